import torch

import tritonbatch as tb


class TritonPythonModel(tb.Model):
    inputs = {"input_ids": tb.Input(mask="mask", bounds=(0, 999))}

    def load(self):
        torch.manual_seed(0)
        net = torch.nn.Embedding(1000, 8).to(self.device).eval()  # your model goes here
        self.net = tb.optimized(net)  # An urgent call can now run between two of its layers.

    def predict(self, batch):
        return {"embedding": (self.net(batch["input_ids"]) * batch["mask"][..., None]).sum(1)}
