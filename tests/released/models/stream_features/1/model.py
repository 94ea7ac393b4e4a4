import torch

import tritonbatch as tb

WINDOW, HOP, BANDS = 400, 160, 80


class TritonPythonModel(tb.Model):
    inputs = {"samples": tb.Input(lengths="new")}
    outputs = {"features": tb.Output(counts="frames")}
    # The samples that no whole frame has used up. Padded on the left, they touch the new ones.
    state = {"overlap": tb.State(dims=(-1,), dtype="FP32", side="left", lengths="kept")}

    def load(self):
        self.window = torch.hann_window(WINDOW, device=self.device)
        bins = torch.arange(WINDOW // 2 + 1, device=self.device)[:, None] * BANDS / (WINDOW // 2)
        bands = (1 - (bins - torch.arange(BANDS, device=self.device)).abs()).clamp(min=0)
        self.bands = bands.repeat_interleave(2, 0)  # A bin has a real and an imaginary part.

    def predict(self, batch):
        total = batch["kept"] + batch["new"]
        frames = ((total - WINDOW) // HOP + 1).clamp(min=0)
        # All rows end to end, after one window of silence, and every window within that.
        sound = torch.cat([batch["overlap"], batch["samples"]], 1)
        windows = torch.cat([self.window * 0, sound.flatten()]).unfold(0, WINDOW, 1)
        rows = torch.arange(len(sound), device=self.device)
        ends = rows * sound.shape[1] + batch["overlap"].shape[1] + batch["new"]
        # Only real frames are computed. Each starts a hop after the one before it in its row.
        firsts = WINDOW + ends - total - HOP * (frames.cumsum(0) - frames)
        starts = firsts.repeat_interleave(frames)
        starts += HOP * torch.arange(len(starts), device=self.device)
        starts = torch.cat([starts, starts.new_zeros(1)])  # An FFT of no frames would fail.
        spectra = torch.fft.rfft(windows.index_select(0, starts).mul_(self.window))[:-1]
        power = torch.view_as_real(spectra).flatten(1).square_()
        return {
            "features": (power @ self.bands).add_(1e-4).log_(),
            "frames": frames,
            "overlap": windows.index_select(0, ends),  # These are each row's last samples.
            "kept": total - frames * HOP,
        }
