import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        ids = pb_utils.get_input_tensor_by_name(request, "input_ids").as_numpy()
        mask = pb_utils.get_input_tensor_by_name(request, "attention_mask").as_numpy()
        tokens = np.stack([ids, ids * mask.sum(1, keepdims=True)], -1).astype(np.float32)
        return pb_utils.InferenceResponse([pb_utils.Tensor("tokens", tokens)])
