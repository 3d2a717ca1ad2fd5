"""Runs the cases of tests/browser in headless Chromium, on WebGPU and on the CPU backend."""

import argparse
import asyncio
import re
import sys
from collections import Counter
from pathlib import Path

from chromium import new_page, serving
from playwright.async_api import Error, Page

FOLDER = Path(__file__).parent.parent / "tests" / "browser"
PLATFORMS = ["wgpu", "cpu"]

Case = tuple[str, str]


async def list_cases(url: str) -> list[Case]:
    async with new_page() as page:
        await page.goto(url)
        return [
            (platform, name)
            for platform in PLATFORMS
            for name in await page.evaluate("platform => caseNames(platform)", platform)
        ]


async def run_case(page: Page, case: Case, timeout: float) -> tuple[str, str]:
    """The outcome, and its reason. The clock is out here, since a case can freeze its page."""
    try:
        running = page.evaluate("([platform, name]) => runCase(platform, name)", list(case))
        lack = await asyncio.wait_for(running, timeout)
    except TimeoutError:
        return "failed", f"it hangs: it has not ended after {timeout} s"
    except Error as error:
        return "failed", re.split(r"\n\nStack:|\n    at ", error.message)[0]
    return ("skipped", f"the device lacks {lack}") if lack else ("passed", "")


async def run_cases(url: str, cases: list[Case], timeout: float) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    left = cases[::-1]
    while left:
        async with new_page() as page:
            await page.goto(url)
            outcome = ""
            # A failure may have left the module or the page unusable.
            while left and outcome != "failed":
                case = left.pop()
                outcome, reason = await run_case(page, case, timeout)
                outcomes[outcome] += 1
                print(f"{'::'.join(case)} ... {outcome}{reason and ': '}{reason}", flush=True)
    return outcomes


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a part of the cases' names")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each case")
    arguments = parser.parse_args()
    if not (FOLDER / "pkg").is_dir():
        parser.error("the module is not built: run `scripts/build_web tests/browser`")
    with serving(FOLDER) as url:
        cases = [case for case in await list_cases(url) if arguments.filter in "::".join(case)]
        if not cases:
            parser.error(f"no case has {arguments.filter!r} in its name")
        outcomes = await run_cases(url, cases, arguments.timeout)
    print(", ".join(f"{outcomes[name]} {name}" for name in ["passed", "failed", "skipped"]))
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
