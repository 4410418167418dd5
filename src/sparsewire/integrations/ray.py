"""Ray Train: `TorchTrainer(function, torch_config=SharedConfig())`, with a function that calls `share()` as usual."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private.node import Node
from ray.train.torch.config import TorchConfig, _TorchBackend

from sparsewire._interfaces import pick_interface

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this is what keeps Ray from replacing 127.0.0.1.
}


@dataclass
class SharedConfig(TorchConfig):
    """A `TorchConfig` under which gloo listens on the interface that reaches the other workers' nodes."""

    @property
    def backend_cls(self) -> type["_Backend"]:
        return _Backend


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_choose_interface, addresses=worker_group.execute(ray.util.get_node_ip_address))
        super().on_start(worker_group, backend_config)


def _choose_interface(addresses: list[str]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME") or pick_interface(addresses[0], addresses)


@contextmanager
def local_cluster(workers: int, **options: Any) -> Iterator[None]:
    """A Ray cluster on 127.0.0.1 with room for `workers` workers, with no dashboard or usage reports.

    `options` go to `ray.init`.
    """
    with (
        patch.dict(os.environ, _PRIVATE),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        _no_cloud_detection(),
        ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, **{"num_cpus": workers, **options}),
    ):
        yield


@contextmanager
def _no_cloud_detection() -> Iterator[None]:
    """Even with usage reports off, Ray's API server asks the cloud providers' metadata addresses where it is, unless
    it finds a cluster's description in its home folder. So that one process gets a home with an empty description.
    """
    unmoved = {
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN_PATH": os.environ.get("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray" / "auth_token")),
    }
    with tempfile.TemporaryDirectory(prefix="sparsewire-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        moved = patch.dict(os.environ, {**unmoved, "HOME": home, "USERPROFILE": home})
        with patch.object(Node, "start_api_server", moved(Node.start_api_server)):
            yield
