"""Make the images and recordings of tests/fixtures/files. It needs Pillow, espeak-ng and ffmpeg.

Usage: python tools/reference/sample_files.py
"""

import random
import subprocess
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

OUT = Path(__file__).resolve().parents[2] / "tests/fixtures/files"
ORIENTATION = 0x0112
SHORT = "The ship is loaded to the line, and the tide is high."
LONG = (
    "The harbour opens at six in the morning. Three ships are waiting outside. "
    "The first one carries wheat and the second one carries coal. "
    "Nobody knows what the third one carries. A pilot goes out in a small boat. "
    "He climbs a ladder and speaks with the captain. The water is deep enough until noon. "
    "After that the ships must wait for the evening. The cranes begin to work at eight. "
    "They lift twenty tons at a time. By night the first ship is empty, and it sits high "
    "in the water. The crew goes into town to eat. Tomorrow they will sail to the north."
)


def scene() -> Image.Image:
    """A sailing boat under the sun, with some grain."""
    image = Image.linear_gradient("L").resize((331, 247))
    image = Image.merge(
        "RGB", [image, image.point(lambda x: 120 + x // 3), image.point([235] * 256)]
    )
    draw = ImageDraw.Draw(image)
    draw.rectangle([0, 170, 331, 247], (20, 70, 130))
    draw.ellipse([250, 20, 300, 70], (255, 220, 40))
    draw.polygon([(70, 165), (230, 165), (200, 195), (100, 195)], (120, 50, 20))
    draw.polygon([(150, 30), (150, 158), (215, 158)], "white")
    draw.polygon([(143, 55), (143, 158), (85, 158)], (220, 40, 40))
    dice = random.Random(1)
    for _ in range(90):
        x, y = dice.randrange(331), dice.randrange(175, 247)
        draw.line([x, y, x + dice.randrange(20), y], (150, 190, 220))
    return image.filter(ImageFilter.GaussianBlur(0.6))


def images() -> None:
    image = scene()
    image.save(OUT / "boat.png", optimize=True)
    image.save(OUT / "boat.jpg", quality=85)
    image.save(OUT / "progressive.jpg", quality=85, progressive=True, subsampling=0)
    image.save(OUT / "boat.webp", quality=80)
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    sideways = image.transpose(Image.Transpose.ROTATE_90)
    for name in ["rotated.jpg", "rotated.webp"]:
        sideways.save(OUT / name, exif=exif)
    image.convert("L").save(OUT / "grey.jpg")
    image.convert("CMYK").save(OUT / "cmyk.jpg")
    image.quantize(16).save(OUT / "palette.png")
    image.resize((240, 620)).quantize(64).save(OUT / "tall.png", optimize=True)
    sideways.save(OUT / "xmp.jpg", xmp=b'<rdf:Description tiff:Orientation="6"/>')
    small = image.resize((37, 61))
    small.putalpha(Image.linear_gradient("L").resize(small.size))
    small.save(OUT / "alpha.png")
    small.save(OUT / "alpha.webp", lossless=True)
    deepen = ["-i", str(OUT / "boat.png"), "-vf", "format=rgb48be,scale=50:40"]
    subprocess.run(["ffmpeg", "-v", "error", "-y", *deepen, str(OUT / "deep.png")], check=True)


def say(text: str, voice: str, name: str, *options: str) -> None:
    speech = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text])
    command = ["ffmpeg", "-v", "error", "-y", "-i", "-", "-bitexact", *options, str(OUT / name)]
    subprocess.run(command, input=speech, check=True)


def recordings() -> None:
    say(SHORT, "en-us", "ship.flac", "-ar", "16000")
    say(SHORT, "en-us", "ship.wav", "-ar", "8000", "-c:a", "pcm_mulaw")
    say(SHORT, "en-us", "ship.mp3", "-ar", "44100", "-ac", "2", "-b:a", "64k")
    say(SHORT, "en-us", "ship.ogg", "-ar", "22050")
    # A pipe can give ffmpeg, and so the reference, only a file whose index comes first.
    say(SHORT, "en-us", "ship.m4a", "-ar", "48000", "-b:a", "48k", "-movflags", "faststart")
    say("Tea.", "en-us", "tea.wav", "-ar", "16000")
    # Opus's three modes in its three containers. A browser's WebM is live, with no length.
    for name, *options in [
        ("tea.opus", "-b:a", "8k", "-application", "voip"),
        ("tea.webm", "-ac", "2", "-live", "1"),
        ("tea.mp4", "-b:a", "20k", "-application", "voip", "-movflags", "faststart"),
    ]:
        say("Tea.", "en-us", name, "-c:a", "libopus", "-ar", "48000", *options)
        decode = ["ffmpeg", "-v", "error", "-y", "-c:a", "libopus", "-i", str(OUT / name)]
        subprocess.run([*decode, "-bitexact", "-ac", "1", str(OUT / f"{name}.flac")], check=True)
    say("Das Schiff liegt im Hafen und das Wetter ist gut.", "de", "hafen.ogg", "-ar", "16000")
    say(LONG, "en-us", "harbour.ogg", "-ar", "16000", "-q:a", "0")


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    images()
    recordings()
