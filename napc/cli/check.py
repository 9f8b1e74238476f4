"""napc check"""

from napc.cli import options
from napc.spec import Network, SpecError


def check(spec: options.Spec, settings: options.Constants = None) -> None:
    """Reports every fault in a spec as FILE:LINE:COLUMN: message. The exit status is 0, or 2 if there is one."""
    network = options.read_network(spec, settings)
    faults: list[str] = []
    for section, check_section in ((network.layout, _check_layout), (network.train, _check_train)):
        try:
            if section:
                check_section(network)
        except SpecError as error:
            faults += error.messages
    if faults:
        raise SpecError(*faults)
    print(options.summarise(network))


# These import late, so that a spec without the section does not wait for its code.


def _check_layout(network: Network) -> None:
    from napc.bundle.layout_file import load_layout

    load_layout(network, None)


def _check_train(network: Network) -> None:
    from napc.learn.config import check_train

    check_train(network)
