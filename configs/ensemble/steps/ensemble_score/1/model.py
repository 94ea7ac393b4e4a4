import torch

import tritonbatch as tb


class TritonPythonModel(tb.Model):
    inputs = {"tokens": tb.Input(pad=0)}  # zeros add nothing to the sum below

    def load(self):
        torch.manual_seed(0)
        net = torch.nn.Linear(8, 4)  # your model goes here
        self.net = tb.optimized(net.to(self.device).eval())

    def predict(self, batch):
        return {"scores": self.net(batch["tokens"].sum(1))}
