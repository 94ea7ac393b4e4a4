"""Transcribes one request at a time, with all of that recording's windows in one call."""

import io

import numpy as np
import soundfile
import torch
import triton_python_backend_utils as pb_utils
from transformers import WhisperForConditionalGeneration, WhisperProcessor

NAME = "openai/whisper-tiny"


class TritonPythonModel:
    def initialize(self, args):
        self.net = WhisperForConditionalGeneration.from_pretrained(NAME).eval()
        self.processor = WhisperProcessor.from_pretrained(NAME)

    @torch.inference_mode()
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        file = io.BytesIO(request.inputs()[0].as_numpy().item())
        sound, rate = soundfile.read(file, dtype="float32")
        windows = [sound[at : at + 30 * rate] for at in range(0, len(sound), 30 * rate)]
        features = self.processor(windows, sampling_rate=rate, return_tensors="pt").input_features
        tokens = self.net.generate(features, language="en", task="transcribe")
        text = "".join(self.processor.batch_decode(tokens, skip_special_tokens=True)).strip()
        return pb_utils.InferenceResponse([pb_utils.Tensor("text", np.array([[text]], object))])
