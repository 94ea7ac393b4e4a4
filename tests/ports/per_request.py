"""What every loop model shares. It is copied beside each one."""

import triton_python_backend_utils as pb_utils


class PerRequest:
    def execute(self, requests):
        responses = []
        for request in requests:
            outputs = self.answer(**{each.name(): each.as_numpy() for each in request.inputs()})
            tensors = [pb_utils.Tensor(name, value) for name, value in outputs.items()]
            responses.append(pb_utils.InferenceResponse(tensors))
        return responses
