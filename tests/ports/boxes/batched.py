import tritonbatch as tb


class TritonPythonModel(tb.Model):
    options = tb.Options(arrays="numpy", join="stack")
    outputs = {
        "num_detections": tb.Output(dims=()),
        "detection_boxes": tb.Output(counts="num_detections", dims=(-1, 4)),
        "detection_scores": tb.Output(counts="num_detections", dims=(-1,)),
        "detection_classes": tb.Output(counts="num_detections", dims=(-1,)),
    }

    def predict(self, batch):
        candidates = batch["INPUT_0"][:, 0].swapaxes(1, 2)
        confident = candidates[..., 4:].max(-1) > 0.9
        kept = candidates[confident]
        return {
            "num_detections": confident.sum(1),
            "detection_boxes": kept[:, :4],
            "detection_scores": kept[:, 4:].max(1),
            "detection_classes": kept[:, 4:].argmax(1),
        }
