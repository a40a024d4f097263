//! Timeouts, the disk and the host's image, from the size of the model.
//!
//! The rates are low guesses, not measurements: a long timeout costs something only on a failure.

use crate::Host;

const GIGABYTE: u64 = 1_000_000_000;
/// The assumed rate of downloading and unpacking a model, in bytes a second.
const DOWNLOAD_RATE: u64 = 25_000_000;
const LOAD_RATE: u64 = 100_000_000;
/// SageMaker's default timeout. This and the next two are in seconds.
const LEAST_TIMEOUT: u64 = 480;
/// The time allowed for importing PyTorch, and installing a handler's requirements.
const PYTHON_START: u64 = 600;
/// SageMaker's limit on each of its timeouts.
pub const LONGEST_TIMEOUT: u64 = 3600;

/// SageMaker's limit on a transform job's instances.
pub const MOST_JOB_INSTANCES: u32 = 100;
/// A transform job's volume, which cannot be changed.
pub const TRANSFORM_DISK_BYTES: u64 = 30 * GIGABYTE;
/// The disk of a serverless endpoint.
pub const SERVERLESS_DISK_BYTES: u64 = 5 * GIGABYTE;
/// A model larger than this may not fit the volume that an endpoint gets by default.
const SMALL_MODEL_BYTES: u64 = 2 * GIGABYTE;
const LARGEST_VOLUME_GIGABYTES: u64 = 512;

/// The host images for an endpoint and a job, with drivers 550 and 535. By default, a host may have
/// 470, which runs no CUDA 12, and so no recent PyTorch.
const ENDPOINT_GPU_IMAGE: &str = "al2-ami-sagemaker-inference-gpu-3-1";
const TRANSFORM_GPU_IMAGE: &str = "al2-ami-sagemaker-batch-gpu-535";
/// The same with driver 580, since Blackwell needs 570 or later.
const ENDPOINT_BLACKWELL_IMAGE: &str = "al2023-ami-sagemaker-inference-gpu-4-1";
const TRANSFORM_BLACKWELL_IMAGE: &str = "al2-ami-sagemaker-batch-gpu-580";

/// What must happen before a container is ready.
#[derive(Clone, Copy)]
pub struct Workload {
    /// The size of the model's files, if it is known.
    pub bytes: Option<u64>,
    /// Whether the container downloads the model from the Hub. Otherwise SageMaker fetches it from
    /// S3.
    pub from_hub: bool,
    pub has_python: bool,
}

/// SageMaker's timeouts for a container's start, in seconds.
#[derive(Clone, Copy)]
pub struct Timeouts {
    /// For SageMaker to fetch and unpack the model.
    pub download: u64,
    /// From the container's start until `/ping` says 200.
    pub startup: u64,
}

impl Workload {
    pub fn timeouts(self) -> Timeouts {
        let seconds = |rate| self.bytes.map_or(LONGEST_TIMEOUT, |bytes| bytes / rate);
        let download = seconds(DOWNLOAD_RATE);
        let load = seconds(LOAD_RATE);
        let (before, inside) = if self.from_hub { (0, download) } else { (download, 0) };
        let python = if self.has_python { PYTHON_START } else { 0 };
        let allow =
            |seconds: u64| (LEAST_TIMEOUT + seconds).next_multiple_of(60).min(LONGEST_TIMEOUT);
        Timeouts { download: allow(before), startup: allow(inside + load + python) }
    }
}

impl Host {
    /// One of this type, with nothing chosen for it.
    pub fn of(instance: &str) -> Self {
        Self { instance: instance.into(), count: None, image: None, disk_gigabytes: None }
    }

    pub fn new(instance: &str, count: Option<u32>, workload: Workload, is_transform: bool) -> Self {
        let mut host = Self { count, ..Self::of(instance) };
        if host.has_gpus() {
            let image = match (is_transform, host.is_blackwell_or_later()) {
                (false, false) => ENDPOINT_GPU_IMAGE,
                (false, true) => ENDPOINT_BLACKWELL_IMAGE,
                (true, false) => TRANSFORM_GPU_IMAGE,
                (true, true) => TRANSFORM_BLACKWELL_IMAGE,
            };
            host.image = Some(image.into());
        }
        if !is_transform && !host.has_own_disk() {
            // The volume holds both an archive and what it unpacks to.
            let room =
                |bytes: u64| (2 * bytes.div_ceil(GIGABYTE) + 10).min(LARGEST_VOLUME_GIGABYTES);
            host.disk_gigabytes = workload.bytes.filter(|&it| it > SMALL_MODEL_BYTES).map(room);
        }
        host
    }

    /// The instance family: `g4dn` for `ml.g4dn.xlarge`.
    fn family(&self) -> &str {
        self.instance.split('.').nth(1).unwrap_or_default()
    }

    pub fn has_gpus(&self) -> bool {
        self.family().starts_with(['g', 'p'])
    }

    /// Blackwell came with g7 and p6. Going by the name also covers types that the table lacks.
    fn is_blackwell_or_later(&self) -> bool {
        let digits = self.family().split(|it: char| !it.is_ascii_digit()).find(|it| !it.is_empty());
        let first = if self.family().starts_with('p') { 6 } else { 7 };
        digits.and_then(|it| it.parse::<u32>().ok()).is_some_and(|generation| generation >= first)
    }

    /// Whether the instance has local NVMe storage. SageMaker attaches no volume to one that does.
    pub fn has_own_disk(&self) -> bool {
        self.family().contains('d') || (self.has_gpus() && !["p2", "p3"].contains(&self.family()))
    }

    pub fn is_arm(&self) -> bool {
        self.family().trim_start_matches(char::is_alphabetic).contains('g')
    }
}
