import torch
from transformers import AutoModelForImageClassification

import tritonbatch as tb

NAME = "microsoft/resnet-50"


class TritonPythonModel(tb.Model):
    inputs = {"image": tb.Input(decode=tb.decode.image(size=(224, 224)))}
    options = tb.Options(scheduler="preemptive")  # Files are then decoded while the network works.

    def load(self):
        net = AutoModelForImageClassification.from_pretrained(NAME)
        self.net = tb.optimized(net.to(self.device).eval())
        self.mean = torch.tensor([0.485, 0.456, 0.406], device=self.device).view(3, 1, 1)
        self.spread = torch.tensor([0.229, 0.224, 0.225], device=self.device).view(3, 1, 1)

    def predict(self, batch):
        pixels = (batch["image"] / 255 - self.mean) / self.spread
        probability, best = self.net(pixels).logits.softmax(-1).max(-1)
        labels = [self.net.config.id2label[index] for index in best.tolist()]
        return {"label": labels, "probability": probability}
