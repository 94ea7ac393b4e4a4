"""The plainest model.py that generates: transformers in FP32, and one request at a time."""

import numpy as np
import triton_python_backend_utils as pb
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TritonPythonModel:
    def initialize(self, args):
        self.net = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)

    def execute(self, requests):
        for request in requests:
            text = pb.get_input_tensor_by_name(request, "text_input").as_numpy().item().decode()
            ids = self.net.generate(**self.tokenizer(text, return_tensors="pt"), max_new_tokens=8)
            answer = pb.Tensor("text_output", np.array([self.tokenizer.decode(ids[0])], object))
            response = pb.InferenceResponse([answer])
            request.get_response_sender().send(response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
