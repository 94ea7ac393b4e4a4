from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonbatch as tb

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TritonPythonModel(tb.Generator):
    def load(self):
        self.net = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32").to(self.device)
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
