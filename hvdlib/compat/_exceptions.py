"""An exception that Horovod programs import, although nothing here raises it."""


class HorovodVersionMismatchError(ImportError):
    """hvdlib is not compiled against any framework, so no version can mismatch."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(name, version, installed_version)
        self.name = name
        self.version = version
        self.installed_version = installed_version

    def __str__(self) -> str:
        return (
            f"{self.name} is at {self.version}, but Horovod was built for {self.installed_version}"
        )
