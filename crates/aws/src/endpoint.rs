//! The address of a service in a region, as botocore's endpoint rules give it.

use crate::{Error, Result, config};

/// The start of a partition's regions, its domain, and its dual-stack domain. Any other region is
/// taken to be in the last, as are GovCloud's.
const PARTITIONS: [(&str, &str, &str); 7] = [
    ("cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"),
    ("eusc-", "amazonaws.eu", "api.amazonwebservices.eu"),
    ("us-iso-", "c2s.ic.gov", "api.aws.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov", "api.aws.scloud"),
    ("eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"),
    ("us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"),
    ("", "amazonaws.com", "api.aws"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    /// The service's name in variables such as `AWS_ENDPOINT_URL_SAGEMAKER`.
    id: &'static str,
    /// What comes before the region in its host's name.
    host: &'static str,
    signing_name: &'static str,
}

#[derive(Clone, Copy)]
struct Variant {
    fips: bool,
    dual_stack: bool,
}

/// Where a service is, and what its requests are signed for.
pub(crate) struct Endpoint {
    /// With no final slash.
    pub address: String,
    pub region: String,
    pub signing_name: &'static str,
}

impl Service {
    pub const SAGEMAKER: Self =
        Self { id: "SAGEMAKER", host: "api.sagemaker", signing_name: "sagemaker" };
    pub const SAGEMAKER_RUNTIME: Self =
        Self { id: "SAGEMAKER_RUNTIME", host: "runtime.sagemaker", signing_name: "sagemaker" };
    pub const LOGS: Self = Self { id: "CLOUDWATCH_LOGS", host: "logs", signing_name: "logs" };
    pub const AUTOSCALING: Self = Self {
        id: "APPLICATION_AUTO_SCALING",
        host: "application-autoscaling",
        signing_name: "application-autoscaling",
    };
    pub const CLOUDWATCH: Self =
        Self { id: "CLOUDWATCH", host: "monitoring", signing_name: "monitoring" };
    pub(crate) const S3: Self = Self { id: "S3", host: "s3", signing_name: "s3" };

    /// Whether a variable or the profile gives an address in place of AWS's.
    pub fn has_custom_address(self) -> bool {
        config::address(self.id).is_some()
    }

    pub(crate) fn endpoint(self, named_region: &str) -> Result<Endpoint> {
        // A region such as fips-us-east-1 is the older way to ask for FIPS.
        let region = named_region.replace("fips-", "").replace("-fips", "");
        let variant = Variant {
            fips: config::uses_fips()? || region != named_region,
            dual_stack: config::uses_dual_stack(self == Self::S3)?,
        };
        let address = match config::address(self.id) {
            Some(custom) => custom.trim_end_matches('/').into(),
            None => format!("https://{}", self.host(&region, variant)?),
        };
        Ok(Endpoint { address, region, signing_name: self.signing_name })
    }

    fn host(self, region: &str, Variant { fips, dual_stack }: Variant) -> Result<String> {
        let partition = PARTITIONS.iter().find(|(start, ..)| region.starts_with(start));
        let &(start, domain, dual_stack_domain) = partition.expect("the last takes any region");
        let usual = format!("{}{}", self.host, if fips { "-fips" } else { "" });
        let name = match self {
            Self::S3 if fips && start == "cn-" => {
                let fix = "unset AWS_USE_FIPS_ENDPOINT, or use_fips_endpoint in the profile";
                return Err(Error(format!("S3 has no FIPS endpoint in {region}; {fix}")));
            }
            Self::S3 if dual_stack => format!("{usual}.dualstack"),
            Self::CLOUDWATCH if dual_stack && region.starts_with("us-gov-") => {
                return Ok(format!("{}.{region}.{dual_stack_domain}", self.host));
            }
            _ if dual_stack => return Ok(format!("{usual}.{region}.{dual_stack_domain}")),
            _ if !fips || !start.is_empty() => usual,
            Self::SAGEMAKER_RUNTIME | Self::LOGS | Self::AUTOSCALING | Self::CLOUDWATCH
                if region.starts_with("us-gov-") =>
            {
                self.host.into()
            }
            Self::SAGEMAKER | Self::SAGEMAKER_RUNTIME => self.host.replace('.', "-fips."),
            _ => usual,
        };
        Ok(format!("{name}.{region}.{domain}"))
    }
}

impl Endpoint {
    pub fn of_bucket(name: &str) -> Result<Self> {
        let mut endpoint =
            Service::S3.endpoint(&config::region()?.unwrap_or("us-east-1".into()))?;
        endpoint.address = match Service::S3.has_custom_address() {
            true => format!("{}/{name}", endpoint.address),
            false => bucket_address(&endpoint.address, name),
        };
        Ok(endpoint)
    }
}

/// A bucket is part of the host's name if AWS's certificate can cover that, and else of the path.
fn bucket_address(service: &str, name: &str) -> String {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    let is_label = (3..=63).contains(&name.len()) && name.trim_matches('-') == name;
    match is_label && name.bytes().all(is_allowed) {
        true => service.replacen("://", &format!("://{name}."), 1),
        false => format!("{service}/{name}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tools/reference/aws_hosts.py` records the file from botocore.
    #[test]
    fn each_service_has_botocores_host_in_each_partition() {
        let services = [
            Service::SAGEMAKER,
            Service::SAGEMAKER_RUNTIME,
            Service::LOGS,
            Service::AUTOSCALING,
            Service::CLOUDWATCH,
            Service::S3,
        ];
        let lines = include_str!("../tests/hosts.txt").lines();
        assert_eq!(lines.clone().count(), 8 * services.len());
        for line in lines {
            let words: Vec<_> = line.split(' ').collect();
            let service = services.iter().find(|service| service.id == words[0]).unwrap();
            let hosts = [(false, false), (true, false), (false, true), (true, true)].map(|it| {
                let variant = Variant { fips: it.0, dual_stack: it.1 };
                service.host(words[1], variant).unwrap_or("none".into())
            });
            assert_eq!(hosts, words[2..]);
        }
    }

    #[test]
    fn a_bucket_is_in_the_hosts_name_where_botocore_puts_it_there() {
        for (name, address) in [
            ("abc", "https://abc.s3.example"),
            ("a.b.c", "https://s3.example/a.b.c"),
            ("A_b", "https://s3.example/A_b"),
        ] {
            assert_eq!(bucket_address("https://s3.example", name), address);
        }
    }
}
