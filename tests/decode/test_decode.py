import base64
import codecs
import io
import json
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tritonbatch as tb


def one(decoder, item):
    (value,) = decoder([item])
    if isinstance(value, Exception):
        raise value
    return value


def test_text():
    assert tb.decode.text()([codecs.BOM_UTF8 + "é".encode(), b"", b"a\0"]) == ["é", "", "a\0"]
    with pytest.raises(tb.RequestError, match="5 bytes, expected at most 4"):
        one(tb.decode.text(max_bytes=4), b"12345")


@pytest.mark.parametrize("value", [{"a": [1, 2.5, None]}, 2**70 + 1, ['"\\', "[" * 99], [[]] * 99])
def test_json(value):
    found = one(tb.decode.json(max_depth=2), codecs.BOM_UTF8 + json.dumps(value).encode())
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (b"[" * 100_000, "100000 deep"),
        (b'["\\\\",' + b"[" * 64, "65 deep"),
        (b"{'a': 1}", "JSON"),
        (b"NaN", "JSON"),
        (b"", "JSON"),
    ],
    ids=range(5),
)
def test_bad_json(item, words):
    with pytest.raises(tb.RequestError, match=words):
        one(tb.decode.json(), item)


@pytest.mark.parametrize("backend", [None, lambda data: base64.b64decode(data, validate=True)])
def test_every_form_of_base64_gives_the_same_bytes(backend):
    decoder = tb.decode.base64(backend=backend)
    for size in (0, 200, 201, 202):
        raw = random.Random(size).randbytes(size)
        clean = base64.b64encode(raw)
        forms = [clean, clean.rstrip(b"="), base64.urlsafe_b64encode(raw), base64.encodebytes(raw)]
        forms += [forms[3].replace(b"\n", b"\r\n"), b" " + forms[2].rstrip(b"=") + b"\n"]
        forms += [b"data:image/png;charset=x;base64," + form for form in forms]
        assert decoder(forms) == [raw] * len(forms)
    for bad in (b"ab$d", b"abcde", b"YQ==YQ==", b"http://127.0.0.1/a"):
        with pytest.raises(tb.RequestError, match="expected base64"):
            one(decoder, bad)


@pytest.fixture
def tokenizer():
    made = Tokenizer(models.WordLevel({"?": 0, "<": 1, ">": 2, "a": 3, "b": 4}, "?"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.TemplateProcessing(
        "< $A >", special_tokens=[("<", 1), (">", 2)]
    )
    made.enable_padding(length=50)
    made.enable_truncation(3)
    return made


def test_tokens_ignore_the_tokenizer_s_own_padding_and_refuse_long_text(tokenizer, tmp_path):
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for given in (tokenizer, tmp_path):
        short, long, bad, empty = tb.decode.tokens(given, max_length=4)(
            [b"a b", b"a b a", b"\xff", b""]
        )
        assert (short.tolist(), empty.tolist()) == ([1, 3, 4, 2], [1, 2])
        assert str(long) == "got 5 tokens, expected at most 4"
        assert "UTF-8" in str(bad)
    assert one(tb.decode.tokens(tokenizer, max_length=4, truncate=True), b"b a b").tolist() == [
        1,
        4,
        3,
        2,
    ]
    assert tokenizer.padding["length"] == 50


def test_a_missing_library_is_reported_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ImportError, match="pip install simplejpeg"):
        tb.decode.image()
    assert callable(tb.decode.image(backend="pillow"))


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **(options if kind == "TIFF" else {"quality": 98, **options}))
    return file.getvalue()


def picture(width=96, height=64):
    """Smooth, and different in every corner."""
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(
        np.stack([x * 255 / width, y * 255 / height, 0 * x + 60], -1).astype(np.uint8)
    )


def close(decoded, expected, tolerance=3):
    expected = np.asarray(expected).transpose(2, 0, 1)
    assert (decoded.value.shape, decoded.value.dtype) == (expected.shape, np.uint8)
    assert np.abs(decoded.value.astype(int) - expected).mean() <= tolerance


@pytest.mark.parametrize("backend", ["turbo", "pillow"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_images_come_out_upright(kind, backend):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(picture(), kind, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
        close(one(tb.decode.image(backend=backend), file), upright, 0.1)
        small = one(tb.decode.image((12, 20), backend=backend), base64.encodebytes(file))
        close(small, upright.resize((20, 12), Image.Resampling.BILINEAR))
        assert small.note == {"size": upright.size[::-1]}


def test_every_pixel_format_has_the_right_tones():
    colour, grey = picture(), picture().convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    clear = colour.copy()
    clear.putalpha(0)
    white = Image.new("RGB", colour.size, "white")
    jpeg = saved(colour, "JPEG")
    cases = [
        (saved(grey, "JPEG"), grey),
        (saved(colour.convert("CMYK"), "JPEG"), colour),
        (saved(colour, "JPEG", progressive=True), colour),
        (saved(colour, "MPO", save_all=True, append_images=[white]), colour),
        (jpeg + b"a video follows", colour),
        (jpeg.replace(b"\xff\xda", b"\0\0\xff\xda", 1), colour),
        (saved(deep, "PNG"), grey),
        (saved(grey.convert("1"), "PNG"), grey.convert("1")),
        (saved(colour.quantize(), "PNG"), colour),
        (saved(Image.new("P", colour.size), "PNG", transparency=0), white),
        (saved(clear, "PNG"), white),
        (saved(clear.convert("LA"), "PNG"), white),
        (saved(clear, "WEBP"), white),
        (saved(colour, "WEBP", save_all=True, append_images=[white]), colour),
    ]
    files = [file for file, _ in cases]
    for size in (None, (32, 48)):
        for decoded, (_, expected) in zip(tb.decode.image(size)(files), cases, strict=True):
            resized = expected.convert("RGB").resize(
                (48, 32) if size else expected.size, Image.Resampling.BILINEAR
            )
            close(decoded, resized)


@pytest.mark.parametrize(
    "kind", ["GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "TGA", "PCX", "QOI", "SGI", "ICO"]
)
def test_what_pillow_reads(kind):
    file = saved(picture(), kind, sizes=[(96, 64)])
    for item in (file, b"data:image/x;base64," + base64.b64encode(file)):
        close(one(tb.decode.image(), item), picture(), 4)


def test_deep_greys_and_other_colour_spaces_keep_their_tones():
    colour, grey = picture(), picture().convert("L")
    values = np.asarray(grey)
    deep = [values / np.float32(255), np.float32(values), np.int32(values), np.int32(values) * 257]
    deep += [(values * np.uint16(257)).astype(order) for order in ("<u2", ">u2")]
    cases = [(saved(Image.fromarray(each), "TIFF"), grey) for each in deep]
    cases += [(saved(colour.convert(mode), "TIFF"), colour) for mode in ("CMYK", "LAB", "RGBA")]
    cases += [
        (b"P5 1 1 65535 \0\xff", Image.new("L", (1, 1), 1)),
        (b"P2\n1 1\n255\n77\n", Image.new("L", (1, 1), 77)),  # It is valid base64 too.
        (saved(Image.new("P", (2, 2)), "GIF", transparency=0), Image.new("L", (2, 2), 255)),
    ]
    for file, expected in cases:
        close(one(tb.decode.image(), file), expected.convert("RGB"), 1)
    with pytest.raises(tb.RequestError, match=r"from -1\.0 to -1\.0, expected 0 to 65535"):
        one(tb.decode.image(), saved(Image.new("F", (2, 2), -1), "TIFF"))


def test_heic_is_read_with_its_package_and_names_it_without(tmp_path):
    pillow_heif.from_pillow(picture()).save(path := tmp_path / "photo.heic", quality=95)
    close(one(tb.decode.image(), path.read_bytes()), picture())
    code = "import sys, tritonbatch as tb; sys.modules['pillow_heif'] = None\n"
    code += "print(tb.decode.image()([sys.stdin.buffer.read()]))"
    printed = subprocess.check_output([sys.executable, "-c", code], input=path.read_bytes())
    assert b"pip install pillow-heif" in printed


def test_postscript_starts_no_program_even_inside_another_format(monkeypatch):
    started = []
    monkeypatch.setattr("PIL.EpsImagePlugin.Ghostscript", lambda *arguments: started.append(1))
    eps = saved(picture(8, 8).convert("L"), "EPS")
    fields = [(3, 60, b"\1\0"), (3, 20, b"\x08"), (3, 30, b"\x08"), (3, 120, b"\5"), (8, 10, eps)]
    iptc = b"".join(struct.pack(">BBBH", 0x1C, a, b, len(data)) + data for a, b, data in fields)
    assert Image.open(io.BytesIO(iptc)).format == "IPTC"
    for file in (eps, iptc):
        with pytest.raises(tb.RequestError, match="expected an image"):
            one(tb.decode.image(), file)
    assert not started


def test_the_limit_on_pixels_holds_whatever_the_outer_header_says():
    large = png_claiming(9000, 9000)
    ico = struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(large), 22) + large
    icns = struct.pack(">4sI4sI", b"icns", len(large) + 16, b"ic07", len(large) + 8) + large
    gif = saved(picture(), "GIF", optimize=False)
    gif = gif.replace(b",\0\0\0\0`\0@\0", b",\0\0\0\0" + struct.pack("<2H", 9000, 9000))
    tiles = saved(picture(), "TIFF", tiffinfo={60000: 9000, 60001: 9000})
    for stand_in, tag in ((60000, 322), (60001, 323)):  # Pillow writes no size of a tile.
        tiles = tiles.replace(struct.pack("<H", stand_in), struct.pack("<H", tag), 1)
    for file in (ico, icns, gif, tiles):
        with pytest.raises(tb.RequestError, match="9000x9000 pixels, expected at most"):
            one(tb.decode.image(max_pixels=20_000), file)
    assert Image.open(io.BytesIO(large)).size == (9000, 9000)  # Other code keeps Pillow's limit.


def test_stored_values_are_those_of_pillow_s_convert():
    clear = picture()
    clear.putalpha(40)
    for file in (saved(clear, "PNG"), saved(clear.convert("LA"), "PNG"), saved(clear, "WEBP")):
        expected = Image.open(io.BytesIO(file)).convert("RGB")
        close(one(tb.decode.image(as_stored=True), file), expected, 0)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile with the red and green primaries exchanged. Its name still says sRGB.
    swapped = srgb.replace(b"rXYZ", b"tmp_").replace(b"gXYZ", b"rXYZ").replace(b"tmp_", b"gXYZ")
    red = Image.new("RGB", (8, 8), (200, 0, 0))
    for profile, colour in ((swapped, (0, 200, 0)), (srgb, (200, 0, 0)), (b"junk", (200, 0, 0))):
        close(
            one(tb.decode.image(), saved(red, "JPEG", icc_profile=profile)),
            Image.new("RGB", (8, 8), colour),
        )


@pytest.mark.parametrize(("gamma", "shade"), [(100_000, 128), (45_455, 55), (0, 55)])
def test_a_png_s_gamma_is_applied(gamma, shade):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", gamma))
    file = saved(Image.new("L", (2, 2), 55), "PNG", pnginfo=chunks)
    close(one(tb.decode.image(), file), Image.new("RGB", (2, 2), (shade,) * 3), 0)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_that_ends_early_is_not_filled_in(mode):
    whole = saved(picture(400, 300).convert(mode), "JPEG")
    with pytest.raises(tb.RequestError, match="damaged"):
        one(tb.decode.image(), whole[: len(whole) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("resample", ["bilinear", "bicubic"])
def test_resizing_is_pillow_s(resample):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8))
    decoded = one(tb.decode.image((30, 40), resample=resample), saved(noise, "PNG"))
    close(decoded, noise.resize((40, 30), Image.Resampling[resample.upper()]), 0.1)


def test_an_image_backend_can_be_replaced():
    decoder = tb.decode.image((2, 2), backend=lambda data: np.full((4, 4, 3), 9, np.uint8))
    assert one(decoder, saved(picture(), "PNG")).value.tolist() == [[[9, 9], [9, 9]]] * 3


def png_claiming(width, height):
    file = bytearray(saved(picture(), "PNG"))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize("backend", ["turbo", "pillow"])
def test_damaged_and_oversized_images_are_refused(tmp_path, backend):
    path = tmp_path / "real.png"
    picture().save(path)
    cases = [(saved(picture(), kind)[:-60], "damaged") for kind in ("JPEG", "PNG", "WEBP")]
    comment = PngImagePlugin.PngInfo()
    comment.add_text("note", "a" * (2**20 + 9), zip=True)
    cases.append((saved(picture(), "PNG", pnginfo=comment), "comment or profile.*1 MiB"))
    cases += [(png_claiming(9000, 9000), "9000x9000"), (png_claiming(10**6, 10**6), "at most")]
    cases += [(item, "expected an image") for item in (b"", bytes(path), b"file://" + bytes(path))]
    for item, words in cases:
        with pytest.raises(tb.RequestError, match=words):
            one(tb.decode.image((8, 8), backend=backend), item)


def mutated(draw, item):
    data = bytearray(item)
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(min(len(data), draw.choice([40, 200, 10**6])) or 1)
        data[at : at + draw.choice([0, 1, 1, 4, 10**6])] = draw.randbytes(draw.choice([0, 1, 1, 4]))
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
def test_mutated_input_gives_a_value_or_a_request_error(tokenizer):
    exif = Image.Exif()
    exif[0x0112] = 6
    images = [saved(picture(24, 16), kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP")]
    images += [saved(picture(24, 16), kind) for kind in ("GIF", "BMP", "TIFF", "ICO", "AVIF")]
    text = json.dumps({"a": [1, {"é": '\\"]'}], "b": 10**30}, ensure_ascii=False).encode()
    draw = random.Random(0)
    for decoder, seeds, kind in (
        (tb.decode.image((8, 8), max_pixels=10**6), [*images, base64.b64encode(images[0])], tuple),
        (tb.decode.json(max_depth=3), [text], object),
        (tb.decode.base64(), [b"data:a/b;base64," + base64.encodebytes(text * 3)], bytes),
        (tb.decode.text(), [text], str),
        (tb.decode.tokens(tokenizer), [text], np.ndarray),
    ):
        values = decoder([mutated(draw, draw.choice(seeds)) for _ in range(1500)])
        good = [value for value in values if not isinstance(value, tb.RequestError)]
        assert 0 < len(good) < len(values)
        assert all(isinstance(value, kind) for value in good)
        assert kind is not tuple or {value.value.shape for value in good} == {(3, 8, 8)}
