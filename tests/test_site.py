"""The site that `make docs` builds."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.surface import public_names

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    build = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", folder]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True)
    return folder


def test_it_has_every_public_name_and_fetches_nothing(site):
    html = "".join(page.read_text("utf-8") for page in site.rglob("*.html"))
    headings = re.findall(r'<h2 [^>]*class="doc doc-heading">(.*?)<a ', html, re.DOTALL)
    assert {re.sub("<.*?>", "", heading).strip() for heading in headings} == public_names().keys()
    assert not re.findall(r'<(?:script|link|img)\b[^>]*"(?:https?:)?//[^>]*>', html)
