from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonbatch as tb

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "main"


class TritonPythonModel(tb.Generator):
    def load(self):
        dtype = "auto" if self.device.type == "cuda" else "float32"  # "auto" is the weights' own.
        net = AutoModelForCausalLM.from_pretrained(NAME, revision=REVISION, dtype=dtype)
        self.net = net.to(self.device)
        self.tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
