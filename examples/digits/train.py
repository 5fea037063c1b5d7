"""Trains the classifier, in some seconds, and writes weights.pt."""

import torch
from digits import WEIGHTS, data, network

torch.manual_seed(0)
model = network()
images, labels = data("train")
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for _ in range(30):
    for batch in torch.randperm(len(labels)).split(32):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
torch.save(model.state_dict(), WEIGHTS)
