"""MindSpore, first through Model.train and then in a hand-written loop.

ticktrace run --job mindspore -- python examples/mindspore_train.py
"""

import os
import tempfile

import mindspore
import numpy as np
from mindspore import nn
from mindspore.dataset import NumpySlicesDataset


def main():
    mindspore.set_seed(0)
    inputs = np.random.default_rng(0).normal(size=(160, 32)).astype(np.float32)
    labels = (inputs.sum(1) > 0).astype(np.int32)
    data = NumpySlicesDataset((inputs, labels), shuffle=False).batch(16)
    network = nn.SequentialCell(nn.Dense(32, 64), nn.ReLU(), nn.Dense(64, 2))
    criterion, optimizer = nn.CrossEntropyLoss(), nn.Adam(network.trainable_params())

    mindspore.Model(network, criterion, optimizer).train(2, data, dataset_sink_mode=False)

    def loss_of(batch, targets):
        return criterion(network(batch), targets)

    with_gradients = mindspore.value_and_grad(loss_of, None, optimizer.parameters)
    for batch, targets in data.create_tuple_iterator(num_epochs=1):
        loss, gradients = with_gradients(batch, targets)
        optimizer(gradients)

    with tempfile.TemporaryDirectory() as folder:
        mindspore.save_checkpoint(network, os.path.join(folder, "model.ckpt"))
    print("loss", float(loss).hex())


if __name__ == "__main__":
    main()
