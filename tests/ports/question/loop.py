"""The first question and the first context become one JSON text, which has no axis at all."""

import json

import numpy as np
from per_request import PerRequest


class TritonPythonModel(PerRequest):
    def answer(self, QUESTION, CONTEXT):
        words = CONTEXT[0].decode().split()
        best = np.argmin([abs(len(word) - len(QUESTION[0].decode())) for word in words])
        return {"output": np.array(json.dumps({"answer": words[best]}), object)}
