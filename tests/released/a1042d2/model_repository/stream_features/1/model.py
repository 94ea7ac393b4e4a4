import torch

import tritonbatch as tb

WINDOW, HOP, BANDS = 400, 160, 80


class TritonPythonModel(tb.Model):
    inputs = {"samples": tb.Input(lengths="new")}
    outputs = {"features": tb.Output(lengths="frames")}
    # The samples that no whole frame has used up. Padded on the left, they touch the new ones.
    state = {"overlap": tb.State(dims=(-1,), dtype="FP32", side="left", lengths="kept")}

    def load(self):
        self.window = torch.hann_window(WINDOW, device=self.device)
        bins = torch.arange(WINDOW // 2 + 1, device=self.device)[:, None] * BANDS / (WINDOW // 2)
        self.bands = (1 - (bins - torch.arange(BANDS, device=self.device)).abs()).clamp(min=0)

    def predict(self, batch):
        width, total = batch["overlap"].shape[1], batch["kept"] + batch["new"]
        frames = ((total - WINDOW) // HOP + 1).clamp(min=0)
        sound = torch.cat([batch["overlap"], batch["samples"]], 1)
        windows = torch.nn.functional.pad(sound, (WINDOW, WINDOW)).unfold(1, WINDOW, 1)
        rows = torch.arange(len(sound), device=self.device)
        hops = HOP * torch.arange(max(frames.max(), 1), device=self.device)
        starts = (WINDOW + width - batch["kept"][:, None] + hops).clamp(max=windows.shape[1] - 1)
        spectra = torch.fft.rfft(windows[rows[:, None], starts] * self.window)
        return {
            "features": ((spectra.real**2 + spectra.imag**2) @ self.bands + 1e-4).log(),
            "frames": frames,
            "overlap": windows[rows, width + batch["new"]],  # Each row's last samples.
            "kept": total - frames * HOP,
        }
