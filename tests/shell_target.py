"""A target whose sources are shell scripts, and whose artifacts are what they print."""

from polyfuse.sdk import SDK_VERSION, Availability, Capabilities, Status, Target


class ShellTarget(Target):
    sdk_version = SDK_VERSION
    device_type = "cpu"
    batch_size = 4
    version = "1"

    def __init__(self, device):
        super().__init__(device)
        self.batches = []

    @classmethod
    def status(cls):
        return Status(Availability.NATIVE, "sh")

    def capabilities(self):
        return Capabilities()

    def toolchain(self):
        return self.version

    def emit(self, launch):
        raise NotImplementedError

    def build(self, sources, workshop):
        self.batches.append([source.text for source in sources])
        return [workshop.run(["sh", "-c", source.text]).encode() for source in sources]

    def load(self, source, artifact):
        printed = artifact.read_text().strip()
        return lambda: printed
