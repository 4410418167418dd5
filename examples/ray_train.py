"""The function of plain_loop.py on a Ray cluster. Run `python ray_train.py --workers 2`.

That starts a cluster on this machine. `--address` uses one of yours. Under torchrun, Ray has nothing to start.
"""

import argparse
import os
import tempfile

import plain_loop
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import sparsewire as sw
from sparsewire.integrations.ray import SharedConfig, local_cluster


def fit(workers, storage):
    ray.cloudpickle.register_pickle_by_value(plain_loop)  # The cluster's nodes do not have that file.
    TorchTrainer(
        plain_loop.train,
        torch_config=SharedConfig(),
        scaling_config=ScalingConfig(num_workers=workers),
        run_config=RunConfig(storage_path=storage),
    ).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--address", help="of a running Ray cluster")
    parser.add_argument("--storage", help="for Ray's records; a cluster needs a place that all its nodes reach")
    options = parser.parse_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        sw.launch(plain_loop.train, options.workers)
    else:
        cluster = ray.init(options.address) if options.address else local_cluster(options.workers)
        with cluster, tempfile.TemporaryDirectory() as folder:
            fit(options.workers, options.storage or folder)
