"""Log spectra for one request at a time, with each sequence's overlap in a dict."""

import torch
import triton_python_backend_utils as pb_utils

WINDOW, HOP, BANDS = 400, 160, 80
STARTS, ENDS = 1, 2
SILENCE = torch.zeros(1, 10, BANDS).numpy()  # The model that computes nothing answers with this.


class TritonPythonModel:
    def initialize(self, args):
        self.window = torch.hann_window(WINDOW)
        bins = torch.arange(WINDOW // 2 + 1)[:, None] * BANDS / (WINDOW // 2)
        self.bands = (1 - (bins - torch.arange(BANDS)).abs()).clamp(min=0)
        self.overlaps = {}

    @torch.inference_mode()
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        sound = torch.from_numpy(request.inputs()[0].as_numpy()[0])
        if not request.flags() & STARTS:
            sound = torch.cat([self.overlaps.pop(request.correlation_id()), sound])
        frames = sound.unfold(0, WINDOW, HOP)
        if not request.flags() & ENDS:
            self.overlaps[request.correlation_id()] = sound[len(frames) * HOP :]
        spectra = torch.fft.rfft(frames * self.window)
        features = ((spectra.real.square() + spectra.imag.square()) @ self.bands + 1e-4).log()
        return pb_utils.InferenceResponse([pb_utils.Tensor("features", features[None].numpy())])
