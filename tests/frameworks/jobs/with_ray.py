"""Reinforcement learning on Ray: three actors generate, and the driver trains on what they give.

The arguments are Ray's temporary folder, and the index of the actor that is slow, or -1.
"""

import json
import os
import sys
import time
from pathlib import Path

import ray
import torch
from scenario import scenario

folder = sys.argv[1]
slow_index = int(sys.argv[2])


@ray.remote(num_cpus=0)
class Generator:
    def __init__(self, index):
        torch.manual_seed(index)
        self.policy = torch.nn.Linear(8, 8).eval()
        self.seconds = 0.2 if index == slow_index else 0.04

    def pid(self):
        return os.getpid()

    def generate(self):
        with torch.no_grad():
            time.sleep(self.seconds)
            return self.policy(torch.randn(2, 8)).tolist()


ray.init(
    address="local",
    num_cpus=1,
    include_dashboard=False,
    object_store_memory=80 << 20,
    _node_ip_address="127.0.0.1",
    _temp_dir=folder,
)
generators = [Generator.remote(index) for index in range(3)]
pids = ray.get([generator.pid.remote() for generator in generators])
Path("pids.json").write_text(json.dumps(pids))
with scenario("train") as own:
    model = torch.nn.Linear(8, 8)
    model.register_forward_pre_hook(lambda *_: time.sleep(0.03))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(25):
        own.steps.append(step)
        rollouts = ray.get([generator.generate.remote() for generator in generators])
        optimizer.zero_grad()
        model(torch.tensor(rollouts)).square().mean().backward()
        optimizer.step()
    own.results += model.parameters()
ray.shutdown()
