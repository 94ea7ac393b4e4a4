"""The fastest engines that are libraries. This runs in their own environment, with no server.

Its arguments name an engine and its settings. Each line of input is some work as JSON, and each
line of output has the seconds that it took and its result.
"""

import json
import os
import sys
import time

import numpy as np


def openvino_genai(folder, threads):
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 1, False
    properties = {"INFERENCE_NUM_THREADS": threads}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def generate(work):
        prompts = [openvino.Tensor(np.array([ids])) for ids, _ in work]
        configs = [genai.GenerationConfig(max_new_tokens=n, min_new_tokens=n) for _, n in work]
        return [each.m_generation_ids[0] for each in pipeline.generate(prompts, configs)]

    return generate


def embedder(infer):
    """Takes rows of ids and a size, and embeds sorted chunks of that size."""

    def embed(work):
        rows, size = work
        order, found = np.argsort([len(each) for each in rows]), []
        for first in range(0, len(rows), size):
            inputs = padded([rows[n] for n in order[first : first + size]])
            found.append((inputs["attention_mask"][:, None].astype("f") @ infer(inputs))[:, 0])
        return np.concatenate(found)[np.argsort(order)]

    return embed


def padded(rows):
    mask = np.arange(max(map(len, rows))) < np.array([[len(each)] for each in rows])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def onnx_runtime(file, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    return embedder(lambda inputs: session.run(None, inputs)[0])


def openvino_encoder(file, threads, calibration=None):
    """With rows to calibrate on, it is static INT8."""
    import openvino

    core, settings = openvino.Core(), {"INFERENCE_NUM_THREADS": threads}
    model = core.read_model(file)
    if calibration:
        import nncf

        samples = nncf.Dataset([padded([each]) for each in calibration])
        kind = nncf.ModelType.TRANSFORMER
        model = nncf.quantize(model, samples, model_type=kind, subset_size=len(calibration))
    else:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return embedder(lambda inputs: request.infer(inputs, share_outputs=True)[0])


def faster_whisper(folder, threads):
    """Several recordings share one batch, by the engine below its own pipeline."""
    import faster_whisper as library

    model = library.WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=threads)
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    settings = {"language": "en", "beam_size": 1, "without_timestamps": True}

    def transcribe(work):
        paths, is_batched = work
        if not is_batched:
            return ["".join(s.text for s in model.transcribe(p, **settings)[0]) for p in paths]
        features = (model.feature_extractor(library.decode_audio(each)) for each in paths)
        encoded = model.encode(np.stack([library.audio.pad_or_trim(each) for each in features]))
        found = model.model.generate(encoded, [start] * len(paths), beam_size=1)
        return [model.hf_tokenizer.decode(each.sequences_ids[0]) for each in found]

    return transcribe


if __name__ == "__main__":
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The engines print their progress.
    run = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    for line in sys.stdin:
        work, started = json.loads(line), time.perf_counter()
        result = run(work)
        answer = [time.perf_counter() - started, result]
        print(json.dumps(answer, default=np.ndarray.tolist), file=output, flush=True)
