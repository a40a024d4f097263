"""Records the hosts that botocore's endpoint rules give, without contacting any.

A line has a service, a region, and its host: plain, FIPS, dual-stack, and both.
"""

from pathlib import Path

from botocore.endpoint_provider import EndpointProvider
from botocore.exceptions import EndpointResolutionError
from botocore.loaders import Loader

SERVICES = {
    "SAGEMAKER": "sagemaker",
    "SAGEMAKER_RUNTIME": "sagemaker-runtime",
    "CLOUDWATCH_LOGS": "logs",
    "APPLICATION_AUTO_SCALING": "application-autoscaling",
    "CLOUDWATCH": "cloudwatch",
    "S3": "s3",
}
# One of each partition.
REGIONS = """eu-west-1 us-gov-west-1 cn-north-1 eusc-de-east-1
    us-iso-east-1 us-isob-east-1 eu-isoe-west-1 us-isof-south-1"""
VARIANTS = [(False, False), (True, False), (False, True), (True, True)]


def host(rules: EndpointProvider, region: str, fips: bool, dual_stack: bool) -> str:
    try:
        endpoint = rules.resolve_endpoint(Region=region, UseFIPS=fips, UseDualStack=dual_stack)
    except EndpointResolutionError:
        return "none"
    return str(endpoint.url).removeprefix("https://")


def main() -> None:
    loader = Loader()
    with (Path(__file__).parents[2] / "crates/aws/tests/hosts.txt").open("w") as file:
        for name, service in SERVICES.items():
            model = loader.load_service_model(service, "endpoint-rule-set-1")
            rules = EndpointProvider(model, loader.load_data("partitions"))
            for region in REGIONS.split():
                print(name, region, *(host(rules, region, *it) for it in VARIANTS), file=file)


if __name__ == "__main__":
    main()
