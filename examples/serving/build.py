"""Makes the one call that `preheat build` needs."""

import model

model.embed("an example")
