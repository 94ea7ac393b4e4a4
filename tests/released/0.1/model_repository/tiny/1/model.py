import torch

import tritonbatch as tb


class TritonPythonModel(tb.Model):
    inputs = {"input_ids": tb.Input(mask="attention_mask", bounds=(0, 30521))}

    def load(self):
        seeded = torch.Generator().manual_seed(0)
        self.table = torch.randn(30522, 32, generator=seeded).to(self.device)

    def predict(self, batch):
        total = (self.table[batch["input_ids"]] * batch["attention_mask"][..., None]).sum(1)
        return {"embedding": torch.nn.functional.normalize(total)}
