from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import tritonbatch as tb

NAME = "microsoft/resnet-50"
REVISION = "main"
MOST_STRETCHED = 50  # Resizing a thinner image by its short side could take any amount of memory.


class TritonPythonModel(tb.Model):
    inputs = {
        "image": tb.Input(decode=tb.decode.image(as_stored=True)),  # `pipeline` reads them so.
        "pixels": tb.Input(ragged=False),
    }

    def load(self):
        net = AutoModelForImageClassification.from_pretrained(
            NAME, revision=REVISION, dtype="float32"
        )
        self.net = tb.optimized(net.to(self.device))
        self.processor = AutoImageProcessor.from_pretrained(NAME, revision=REVISION)

    def preprocess(self, rows):
        for _, *sides in (each.shape for each in rows["image"]):
            if max(sides) > MOST_STRETCHED * min(sides):
                raise tb.RequestError(f"'image' is {sides}, expected at most {MOST_STRETCHED} to 1")
        images = [Image.fromarray(each.transpose(1, 2, 0)) for each in rows["image"]]
        return {"pixels": list(self.processor(images, return_tensors="pt")["pixel_values"])}

    def predict(self, batch):
        logits = self.net(pixel_values=batch["pixels"]).logits
        score, best = logits.softmax(-1).max(-1)
        return {"label": [self.net.config.id2label[n] for n in best.tolist()], "score": score}
