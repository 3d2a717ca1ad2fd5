"""Uses the page of examples/browser in headless Chromium, with WebGPU and without."""

import argparse
import asyncio
import re
import tempfile
from pathlib import Path

import numpy as np
from chromium import new_page, serving
from playwright.async_api import Page, expect
from safetensors import safe_open
from safetensors.numpy import save_file

FOLDER = Path(__file__).parent.parent / "examples" / "browser"
MIB = 1 << 20

# Notes the longest read, and can spoil one byte of the file in every read of it but the first.
WATCH_READS = """const {arrayBuffer, slice} = Blob.prototype;
Blob.prototype.slice = function (start, end) {
  return Object.assign(slice.call(this, start, end), {start});
};
Blob.prototype.arrayBuffer = async function () {
  window.longestRead = Math.max(window.longestRead ?? 0, this.size);
  const bytes = new Uint8Array(await arrayBuffer.call(this)), at = window.spoiled - this.start;
  if (at >= 0 && at < this.size && window.readsOfIt++ > 0) bytes[at] ^= 1;
  return bytes.buffer;
};"""


def write_sample(path: Path) -> None:
    """Its first tensor takes several reads."""
    sizes = [20 * MIB, 0, 3, *[3 * MIB + 1] * 8]
    noise = np.random.default_rng(1).integers
    save_file({f"t{i}": noise(256, size=n, dtype=np.uint8) for i, n in enumerate(sizes)}, path)


async def stream(page: Page, file: Path, budget: str) -> str:
    """Fills in the form, and returns the page's verdict."""
    await page.get_by_label("Safetensors file").set_input_files(file)
    await page.get_by_label("Device budget").fill(budget)
    await page.get_by_role("button", name="Stream").click()
    verdict = page.get_by_role("status")
    await expect(verdict).to_have_text(re.compile("^(Verified|Failed)"), timeout=600_000)
    return await verdict.inner_text()


async def check_streaming(page: Page, file: Path, budget_mib: int, device: str) -> None:
    verdict = await stream(page, file, f"{budget_mib} MiB")
    print(verdict)
    found = re.fullmatch(r"Verified (\d+) tensors .* at most ([\d.]+) MiB on (.*)\.", verdict)
    assert found, verdict
    with safe_open(file, "numpy") as reference:
        assert int(found[1]) == len(reference.keys())
    assert float(found[2]) <= budget_mib and found[3] == device
    assert await page.evaluate("longestRead") <= 16 * MIB
    phases = page.locator("#phases td:first-child")
    await expect(phases).to_have_text(["read file", "load", "pass 1", "pass 2", "pass 3"])
    curve = await page.locator("#chart .device").bounding_box()
    budget = await page.locator("#chart .budget").bounding_box()
    assert curve and budget and curve["height"] > 20 and curve["y"] > budget["y"] - 5


async def check_refusals(page: Page, sample: Path) -> None:
    cut, other = sample.with_name("cut.safetensors"), sample.with_name("other.safetensors")
    cut.write_bytes(sample.read_bytes()[:MIB])
    other.write_text("<html>Not found</html>")
    for file, budget, cause in [
        (sample, "plenty", '"plenty" is not a size'),
        (sample, "50%", "give the budget in bytes"),
        (other, "8 MiB", "other.safetensors is not a safetensors file"),
        (cut, "8 MiB", "cut.safetensors: "),
    ]:
        verdict = await stream(page, file, budget)
        assert verdict.startswith("Failed") and cause in verdict, verdict
    await page.evaluate("at => { window.spoiled = at; window.readsOfIt = 0; }", 17 * MIB)
    verdict = await stream(page, sample, "8 MiB")
    assert verdict == 'Failed: tensor "t0" differs from the file', verdict


async def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a checkpoint; a small one by default")
    parser.add_argument("--budget", type=int, default=16, help="in MiB")
    parser.add_argument("--screenshots", type=Path, help="a folder for them")
    arguments = parser.parse_args()
    if not (FOLDER / "pkg").is_dir():
        parser.error("the page is not built: run `scripts/build_web examples/browser`")
    sample = scratch / "sample.safetensors"
    write_sample(sample)
    with serving(FOLDER) as url:
        for platform, note in [("wgpu", "Using WebGPU"), ("cpu", "offers no WebGPU adapter")]:
            async with new_page(webgpu=platform == "wgpu") as page:
                await page.add_init_script(WATCH_READS)
                await page.goto(url)
                await expect(page.locator("#device")).to_contain_text(note, timeout=60_000)
                file = arguments.file or sample
                await check_streaming(page, file, arguments.budget, f"{platform}:0")
                if folder := arguments.screenshots:
                    await page.screenshot(path=folder / f"{platform}.png", full_page=True)
                await check_refusals(page, sample)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
