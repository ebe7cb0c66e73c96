"""``regions="auto"``: a graph is cut at its model's repeated blocks, and each kind of piece is compiled once.

Dynamo still traces the whole model. So the model is not touched, its guards and side effects are the usual ones, and
a layer's index, which only chose the tensors that it reads, is no part of a piece.
"""
