"""A service that never waits for a compile: PREHEAT_ON_MISS=background uvicorn app:app"""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

import model
import prometheus_client
from fastapi import FastAPI, Query, Response

import preheat


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # The server takes no request until this has loaded the stored variants.
    preheat.warm_up(model.embed, "an example")
    yield


app = FastAPI(lifespan=lifespan)
preheat.metrics.register()
app.mount("/metrics", prometheus_client.make_asgi_app())


@app.get("/embed")
def embed(text: Annotated[str, Query(min_length=1)]) -> list[float]:
    return model.embed(text)


@app.get("/ready")
def ready() -> Response:
    return Response(status_code=200 if preheat.ready(model.embed, "an example") else 503)


@app.get("/healthy")
def healthy() -> bool:
    return True
