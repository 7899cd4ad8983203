"""Dask, with futures: they cost less for each iteration than `dask.array` does."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from algorithms import Vector
from distributed import Client, wait
from problems import Problem, read

from contenders import Workers
from contenders.row_blocks import Parts, RowBlocks, Step, combine


class _Chunks(RowBlocks):
    """A task reads each chunk, so Dask reads it again if its worker dies."""

    def __init__(self, client: Client, addresses: list[str], problem: Problem) -> None:
        shards, self._rows = zip(*map(problem.share, range(len(addresses))), strict=True)
        self._client = client
        self._chunks = [
            client.submit(read, paths, workers=[address], allow_other_workers=True, pure=False)
            for paths, address in zip(shards, addresses, strict=True)
        ]
        wait(self._chunks)

    def round(self, step: Step, x: Vector, u: Vector) -> Parts:
        each = [x] * len(self._rows), [u[rows] for rows in self._rows]
        tasks = self._client.map(step, self._chunks, *each, pure=False)
        return combine(self._client.gather(tasks))


class _Workers(Workers):
    def __init__(self, client: Client) -> None:
        pids = client.run(os.getpid)
        self._client, self._addresses, self.pids = client, list(pids), list(pids.values())

    def place(self, problem: Problem) -> nullcontext[_Chunks]:
        return nullcontext(_Chunks(self._client, self._addresses, problem))


@contextmanager
def workers(client: Client) -> Iterator[_Workers]:
    yield _Workers(client)
