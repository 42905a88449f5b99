"""A job: the source, plan, method and format of one output folder."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from mlxq.environment import versions
from mlxq.methods.protocol import Method, Request
from mlxq.output.report import Report
from mlxq.output.shards import ShardWriter
from mlxq.output.workspace import Workspace
from mlxq.progress import Progress
from mlxq.recipe import Plan, resolved_recipe
from mlxq.source.checkpoint import Source
from mlxq.walk.budget import Budget
from mlxq.walk.estimate import Estimate, estimate


class Sink(Protocol):
    """An output format. A method's results go to MLX shards, from which a sink makes its files."""

    name: str
    """Part of the hash of a job's inputs."""

    def notes(self, plan: Plan) -> list[str]:
        """What the user is told before the work."""

    def extra_disk(self, plan: Plan) -> int:
        """The bytes that it needs beside the shards."""

    def preflight(self, plan: Plan) -> None:
        """Stop now if `finish` would fail."""

    def settle(self, plan: Plan, budget: Budget, progress: Progress) -> Plan:
        """The plan with what this format needs, where only the source's weights can show that."""

    def shard_folder(self, space: Workspace) -> Path: ...

    def finish(self, plan: Plan, shards: ShardWriter, space: Workspace, progress: Progress) -> None:
        """Make the weights of the staged folder from the finished shards."""

    def check(self, plan: Plan, report: Report, space: Workspace, budget: Budget, progress: Progress) -> None:
        """Check the staged folder, and add to its report what only this format knows."""


@dataclass(frozen=True)
class Job:
    request: Request
    plan: Plan
    sink: Sink
    description: str | None
    """For the resolved recipe and the card."""

    @property
    def source(self) -> Source:
        return self.request.source

    @cached_property
    def method(self) -> Method:
        return self.request.method(self.request, self.plan)

    @cached_property
    def header(self) -> dict[str, Any]:
        """The `$` keys of the resolved recipe that are known before the work."""
        described = {"$description": self.description} if self.description else {}
        return {"$method": self.method.name()} | self.method.header | described

    @cached_property
    def estimate(self) -> Estimate:
        method = self.method
        found = estimate(
            self.source, method.costs(exact=True), self.request.max_memory, method.lighter(), self.plan
        )
        return replace(found, disk=found.disk + self.sink.extra_disk(self.plan))

    @cached_property
    def inputs(self) -> str:
        """A hash of everything that decides the folder's bytes."""
        header = {key: value for key, value in self.header.items() if key != "$description"}
        parts = [
            self.source.digest,
            resolved_recipe(self.plan),
            header,
            self.method.fingerprint(),
            versions(),
        ]
        digest = hashlib.sha256(json.dumps(parts + sorted(self.source.parts.roles)).encode()).hexdigest()
        return hashlib.sha256(f"{digest} {self.sink.name}".encode()).hexdigest() if self.sink.name else digest
