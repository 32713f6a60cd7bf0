"""Images that an earlier release converted must open for good. A sample is never changed."""

import tarfile
from pathlib import Path

from megaflow.infra.images.store.record import ARCHITECTURE
from tests.infra.images.rig import layer, member, use

SAMPLE = Path(__file__).parents[2] / "formats/images-1/blobs.tar.gz"


async def test_a_converted_image_opens_whole_and_its_files_are_not_stored_again(deployment, host):
    with tarfile.open(SAMPLE) as sample:
        sample.extractall(deployment.blobs, filter="data")
    [record] = deployment.blobs.glob("images/1/names/*")
    record.rename(record.with_name(record.name.replace("amd64", ARCHITECTURE)))
    script = """
        echo $(find * -printf '%p:%y\\n' | sort); echo $(cat link twin) $(stat -c '%a %.1Y' kept) $(wc -c < large)
        sha256sum pack | cut -c-16
    """

    assert (await use(host, "sample:1")).config == {"WorkingDir": "/app"}
    assert (await deployment.look(host, "sample:1", script)).splitlines() == [
        "emptied:d empty:f kept:f large:f link:l pack:f pipe:p same:f twin:f",
        "texttext 751 1700000000.5 5000000",
        "bf8336f4d16e03b5",
    ]
    before = deployment.packed_bytes()
    await deployment.add("another", layer(member("file", b"text")))
    assert deployment.packed_bytes() == before
