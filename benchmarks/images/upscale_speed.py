"""The speed and the memory of `upscale` on a video, and its speed on a large photo against ONNX Runtime.

Each job prints and saves both wall time and processor time. Only the latter is meaningful on a busy machine.
"""

import argparse
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

import sr_moo
from benchmarks import common
from benchmarks.deploying.graphs import measure_python_command, pad_to_24_megapixels
from sr_moo.images import read_rgb
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.utils.allocator import retain_freed_memory
from sr_moo.video.decoding import inspect_video
from sr_moo.video.encoders import add_encoded_stream

FRAME_RATE, SAMPLE_RATE = 25, 48_000


def write_clip(photo, path, width, height, frame_count):
    """Write an H.264 and AAC clip that pans back and forth over `photo`."""
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", FRAME_RATE, {"crf": "20", "preset": "veryfast"})
        video.cctx.width, video.cctx.height = width, height
        audio = container.add_stream("aac", SAMPLE_RATE, layout="mono")
        sample_count = SAMPLE_RATE // FRAME_RATE
        for index in range(frame_count):
            offset = abs(index % 200 - 100)
            pixels = photo[400 + offset :, 500 + 3 * offset :][:height, :width]
            frame = av.VideoFrame.from_ndarray(pixels)
            samples = np.sin((index * sample_count + np.arange(sample_count)) / 20).astype(np.float32)
            sound = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.pts, sound.pts, sound.sample_rate = index, index * sample_count, SAMPLE_RATE
            container.mux(video.encode(frame) + audio.encode(sound))
        container.mux(video.encode() + audio.encode())


def decode_frames(path):
    with av.open(path) as container:
        container.streams.video[0].cctx.thread_type = "AUTO"
        return list(container.decode(video=0))


def encode_frames(frames, source_path, video, path):
    """Encode `frames` to `path` with the settings that `upscale` uses for `video`, the file `source_path`."""
    with av.open(source_path) as source, av.open(path, "w") as output:
        stream = add_encoded_stream(output, source.streams.video[0], video, path, 2, None)
        for frame in frames:
            frame.pict_type = av.video.frame.PictureType.NONE
            output.mux(stream.encode(frame))
        output.mux(stream.encode())


@torch.no_grad()
def run_network(network, inputs):
    for image in inputs:
        network(image)


def time_job(job):
    start_time = time.perf_counter()
    processor_seconds = common.time_call(job, time.process_time)
    return {"wall": time.perf_counter() - start_time, "processor": processor_seconds}


def compute_ratio(seconds):
    """Divide the `seconds` of `upscale` by those of decoding, encoding and the faster form of the network."""
    network_seconds = min(seconds["network"], seconds["tiled network"])
    return seconds["upscale"] / (network_seconds + seconds["decode"] + seconds["encode"])


def measure_video(arguments, directory):
    """Time `sr_moo.upscale` on a 640x360 clip, against the bare network, decoder and encoder on the same frames."""
    source, output = directory / "clip.mp4", directory / "large.mp4"
    write_clip(read_rgb(arguments.photo), source, 640, 360, arguments.frames)
    upscale = partial(sr_moo.upscale, "swift", source, output, device="cpu", overwrite=True)
    upscale()
    network = sr_moo.load_model("swift").for_deployment().to(memory_format=torch.channels_last)
    upscaler = TiledUpscaler(network)
    pixels = [frame.to_ndarray(format="rgb24") for frame in decode_frames(source)]
    inputs = [torch.from_numpy(image.copy())[None].permute(0, 3, 1, 2) / 255 for image in pixels]
    jobs = {
        "upscale": upscale,
        "network": partial(run_network, network, inputs),
        "tiled network": lambda: list(map(upscaler, pixels)),
        "decode": partial(decode_frames, source),
        "encode": partial(encode_frames, decode_frames(output), source, inspect_video(source), directory / "peer.mp4"),
    }
    rounds = [{name: time_job(job) for name, job in jobs.items()} for _ in range(arguments.rounds)]
    for clock in ("wall", "processor"):
        for name in jobs:
            print(clock, name, common.format_median_and_range([times[name][clock] for times in rounds]))
        ratios = [compute_ratio({name: times[name][clock] for name in jobs}) for times in rounds]
        print(clock, "ratio", common.format_median_and_range(ratios))
    return {"frames": arguments.frames, "rounds": rounds}


def measure_upscale_command(model, source, output, threads):
    """Return the wall seconds, processor seconds and peak memory of `sr-moo upscale`, from start to exit."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = "-m", "sr_moo", "upscale", model, source, "--out", output, "--overwrite", "--device", "cpu"
    row = measure_python_command(*command, OMP_NUM_THREADS=str(threads))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    row["processor_seconds"] = round(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, 1)
    print(Path(model).name, source.name, row, flush=True)
    return row


def measure_memory(arguments, directory):
    """Measure the command's peak memory on a short and a long 192x108 clip."""
    rows = {}
    for frame_count in (100, 2000):
        source = directory / f"{frame_count}-frames.mp4"
        write_clip(read_rgb(arguments.photo), source, 192, 108, frame_count)
        rows[frame_count] = measure_upscale_command("swift", source, directory / "large.mp4", arguments.threads)
    return rows


def measure_photo(arguments, directory):
    """Time the command on a 24-megapixel JPEG, with each gated model's file and with its exported ONNX file."""
    source = directory / "photo.jpg"
    Image.fromarray(pad_to_24_megapixels(read_rgb(arguments.photo))).save(source, quality=95)
    rows = {}
    for name in arguments.models:
        sr_moo.export(name, directory / f"{name}.onnx")
        for _ in range(arguments.rounds):
            for model in (name, directory / f"{name}.onnx"):
                row = measure_upscale_command(model, source, directory / "large.jpg", arguments.threads)
                rows.setdefault(Path(model).name, []).append(row)
    return rows


JOBS = {"video": measure_video, "memory": measure_memory, "photo": measure_photo}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--photo", required=True, help="a photo of at least 1440x860 pixels, such as one of DIV2K")
    parser.add_argument("--threads", type=int, default=1, help="of the network")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=25, help="for the job video")
    parser.add_argument("--models", nargs="+", default=["nano"], help="for the job photo")
    arguments = parser.parse_args()
    retain_freed_memory()
    torch.set_num_threads(arguments.threads)
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory() as directory:
            result = JOBS[job](arguments, Path(directory))
        key = f"{job}, {arguments.threads} thread(s)"
        common.save_results("upscale_speed", common.load_results("upscale_speed") | {key: result})


if __name__ == "__main__":
    main()
