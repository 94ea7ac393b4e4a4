from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonbatch as tb

NAME = "distilbert/distilgpt2"


class TritonPythonModel(tb.Generator):
    inputs = {"max_tokens": tb.Input(default=16, bounds=(1, 512))}

    def load(self):
        self.net = AutoModelForCausalLM.from_pretrained(NAME).to(self.device)
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)

    def preprocess(self, rows):
        return {"text_input": rows["prompt"], "stream": [True] * len(rows["prompt"])}

    def postprocess(self, outputs, batch):
        return {"token": outputs["token"], "text": outputs["text_output"]}
