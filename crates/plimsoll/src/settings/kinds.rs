//! The kinds of value that settings take, and how each is read.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use batch::Encoding;
use engine::{Float, Fp8};
use serde_json::{Map, Value};
use server::{BatchStrategy, Platform, Url};

use super::declaration::{Kind, SECRET, SWITCH};

/// The largest value of a count: far above any use, and low enough that sums and products of counts
/// do not overflow.
const LARGEST_COUNT: usize = 1 << 28;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Auto,
    Cpu,
    /// The GPUs with these numbers, or all.
    Cuda(Option<Vec<usize>>),
    /// This many pretend GPUs.
    Emulated(usize),
}

/// The value of `--dtype`. `None` is `auto`.
#[derive(Clone, Copy, Debug)]
pub struct Dtype(pub Option<Float>);

/// The same for `--kv-cache-dtype`.
#[derive(Clone, Copy, Debug)]
pub struct CacheDtype(pub Option<Fp8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    None,
    IfNeeded,
    Int8,
    Int4,
    /// A format that a checkpoint is converted to beforehand.
    Prequantized,
}

const fn kind<T>(placeholder: &'static str, parse: fn(&str) -> Result<T, String>) -> Kind<T> {
    Kind { placeholder, parse }
}

/// The kind of a type that parses itself with `FromStr`.
pub const fn named<T: FromStr<Err: Display>>(placeholder: &'static str) -> Kind<T> {
    kind(placeholder, |text| text.parse().map_err(|error: T::Err| error.to_string()))
}

pub const fn text(placeholder: &'static str) -> Kind<String> {
    named(placeholder)
}

pub const SECRET_TEXT: Kind<String> = kind(SECRET, |text| match text {
    "" => Err("it is empty".into()),
    _ => Ok(text.into()),
});
pub const REGION: Kind<String> = kind("REGION", |text| {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    match text.contains('-') && text.bytes().all(is_allowed) {
        true => Ok(text.into()),
        false => Err("it takes a region such as us-east-1".into()),
    }
});
pub const FOLDER: Kind<PathBuf> = named("FOLDER");
pub const BOOL: Kind<bool> = kind(SWITCH, parse_switch);
pub const COUNT: Kind<usize> = kind("N", |text| parse_count(text, 1));
pub const COUNT_OR_ZERO: Kind<usize> = kind("N", |text| parse_count(text, 0));
pub const SIZE: Kind<usize> = kind("SIZE", parse_size);
pub const SIZES: Kind<Vec<usize>> = kind("SIZES", |text| text.split(',').map(parse_size).collect());
/// Each adapter's name, and where it is.
pub const ADAPTERS: Kind<Vec<(String, String)>> = kind("NAME=PATH,...", |text| {
    let mut adapters: Vec<(String, String)> = Vec::new();
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (name, at) = match item.split_once('=') {
            Some((name, at)) => (name.trim().into(), at.trim()),
            None => (store::Source::split_revision(item).0, item),
        };
        if name.is_empty() || at.is_empty() || adapters.iter().any(|(taken, _)| *taken == name) {
            return Err(
                "it takes NAME=PATH or a Hub id, with commas between and no name twice".into()
            );
        }
        adapters.push((name, at.into()));
    }
    Ok(adapters)
});
pub const TIME: Kind<Duration> = kind("TIME", parse_time);
pub const PORT: Kind<u16> =
    kind("PORT", |text| text.parse().map_err(|_| "it takes a number from 0 to 65535".into()));

pub const SHARE: Kind<f64> = kind("SHARE", |text| parse_between(text, 0.0, 1.0));
pub const LOGIT_BIAS: Kind<f64> = kind("NUMBER", |text| parse_between(text, 0.0, 1e6));

fn parse_between(text: &str, least: f64, most: f64) -> Result<f64, String> {
    let number = text.parse().ok().filter(|&number| least < number && number < most);
    number.ok_or_else(|| format!("it takes a number above {least} and below {most}"))
}

pub const SEED: Kind<u64> =
    kind("N", |text| text.parse().map_err(|_| "it takes a whole number from 0 to 2^64 - 1".into()));

pub const ENCODING: Kind<&Encoding> = kind("NAME", |text| {
    let encoding = Encoding::for_label_no_replacement(text.as_bytes());
    encoding.ok_or_else(|| "it takes a name such as utf-8, windows-1251 or shift_jis".into())
});

pub const ADDRESS: Kind<IpAddr> = kind("ADDRESS", |text| match text {
    "localhost" => Ok(Ipv4Addr::LOCALHOST.into()),
    _ => text.parse().map_err(|_| "it takes an IP address, such as 127.0.0.1 or 0.0.0.0".into()),
});

pub const URL: Kind<Url> = kind("URL", |text| {
    let url = if text.contains("://") { text.parse() } else { format!("http://{text}").parse() };
    let url = url.ok().filter(|url: &Url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "it takes an address such as http://localhost:4317".into())
});

pub const HEADER: Kind<String> = kind("TEXT", |text| {
    let printable = text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    if printable { Ok(text.into()) } else { Err("it takes printable ASCII".into()) }
});

pub const LOG_FILTER: Kind<String> = kind("LEVEL", |text| {
    let filter = text.to_lowercase().replace("warning", "warn").replace("critical", "error");
    // A misspelt level would be taken for a module's name, and silence everything else.
    let levels = filter.split(',').filter_map(|directive| directive.rsplit('=').next());
    for level in levels {
        one_of(level, &["error", "warn", "info", "debug", "trace", "off"].map(|name| (name, ())))?;
    }
    Ok(filter)
});

pub const PARAMETERS: Kind<Map<String, Value>> = kind("JSON", |text| {
    serde_json::from_str(text)
        .map_err(|error| format!(r#"it takes an object such as {{"max_new_tokens":50}}; {error}"#))
});

pub const CHOICES: Kind<Vec<String>> = kind("A,B,…", |text| {
    let separated = || text.split(',').map(|choice| choice.trim().to_owned()).collect();
    let choices: Vec<String> = serde_json::from_str(text).unwrap_or_else(|_| separated());
    let is_valid = choices.len() > 1 && choices.iter().all(|choice| !choice.trim().is_empty());
    is_valid.then_some(choices).ok_or("it takes two or more texts, such as yes,no".into())
});

pub const DEVICE: Kind<Device> = kind("DEVICE", |text| {
    let numbered = |list: &str| {
        let numbers = list.split(',').map(|number| number.trim().parse().ok());
        let numbers: Vec<usize> = numbers.collect::<Option<_>>()?;
        let is_new = |(index, number)| !numbers[..index].contains(number);
        numbers.iter().enumerate().all(is_new).then(|| Device::Cuda(Some(numbers.clone())))
    };
    let device = match text.to_lowercase().as_str() {
        "auto" => Some(Device::Auto),
        "cpu" => Some(Device::Cpu),
        "cuda" => Some(Device::Cuda(None)),
        other => match other.split_once(':') {
            Some(("cuda", list)) => numbered(list),
            Some(("emulated", count)) => {
                count.parse().ok().filter(|count| (1..=8).contains(count)).map(Device::Emulated)
            }
            _ => None,
        },
    };
    device.ok_or_else(|| {
        "it takes auto, cpu, cuda, distinct GPUs such as cuda:0,1, or emulated:1 to 8".into()
    })
});

pub const DTYPE: Kind<Dtype> = kind("DTYPE", |text| {
    let choices = [
        ("auto", None),
        ("float32", Some(Float::Float32)),
        ("bfloat16", Some(Float::Bfloat16)),
        ("float16", Some(Float::Float16)),
    ];
    one_of(text, &choices).map(Dtype)
});

pub const CACHE_DTYPE: Kind<CacheDtype> = kind("DTYPE", |text| {
    let (e4m3, e5m2) = (Some(Fp8::E4m3), Some(Fp8::E5m2));
    let choices = [
        ("auto", None),
        ("fp8", e4m3),
        ("fp8_e4m3", e4m3),
        ("fp8_e4m3fn", e4m3),
        ("fp8_e5m2", e5m2),
    ];
    one_of(text, &choices).map(CacheDtype)
});

pub const ROUNDING: Kind<Rounding> = kind("FORMAT", |text| match text.to_lowercase().as_str() {
    "bitsandbytes" | "eetq" | "fp8" => Ok(Rounding::Int8),
    "int4" | "bitsandbytes-nf4" | "bitsandbytes-fp4" => Ok(Rounding::Int4),
    "awq" | "compressed-tensors" | "exl2" | "gptq" | "marlin" => Ok(Rounding::Prequantized),
    name => one_of(
        name,
        &[("int8", Rounding::Int8), ("auto", Rounding::IfNeeded), ("none", Rounding::None)],
    ),
});

pub const PLATFORM: Kind<Platform> = kind("PLATFORM", |text| {
    let choices = [
        ("sagemaker", Platform::SageMaker),
        ("batch-transform", Platform::BatchTransform),
        ("other", Platform::Other),
    ];
    one_of(text, &choices)
});

pub const BATCH_STRATEGY: Kind<BatchStrategy> = kind("STRATEGY", |text| {
    use BatchStrategy::{MultiRecord, SingleRecord};
    // The SDK's local mode passes on the spelling of the job's API.
    let name = text.replace("eRecord", "E_RECORD").replace("iRecord", "I_RECORD");
    one_of(&name, &[("SINGLE_RECORD", SingleRecord), ("MULTI_RECORD", MultiRecord)])
});

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("it takes one of {}", names.join(", "))
    })
}

/// Parses a boolean, in the spellings that the toolkit takes, which include TGI's.
pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "y" | "yes" | "t" | "true" | "on" | "1" => Ok(true),
        "n" | "no" | "f" | "false" | "off" | "0" => Ok(false),
        _ => Err("it takes true or false".into()),
    }
}

fn parse_count(text: &str, least: usize) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (least..=LARGEST_COUNT).contains(count));
    count.ok_or_else(|| format!("it takes a whole number from {least} to {LARGEST_COUNT}"))
}

/// A number and its unit in lower case.
fn split_unit(text: &str) -> Option<(f64, String)> {
    let number = text.trim_end_matches(char::is_alphabetic);
    Some((number.trim().parse().ok()?, text[number.len()..].to_lowercase()))
}

fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = split_unit(text).and_then(|(number, unit)| {
        let prefix = unit.strip_suffix('b').unwrap_or(&unit);
        let (prefix, base) = prefix.strip_suffix('i').map_or((prefix, 1000f64), |p| (p, 1024.0));
        let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?;
        Some(number * base.powi(power as i32))
    });
    let bytes = bytes.filter(|bytes| (1.0..1e15).contains(bytes)).map(|bytes| bytes as usize);
    bytes.ok_or_else(|| "it takes a size such as 900MiB, 16GB or a number of bytes".into())
}

pub fn parse_time(text: &str) -> Result<Duration, String> {
    let seconds = split_unit(text).and_then(|(number, unit)| match unit.as_str() {
        "ms" => Some(number / 1000.0),
        "" | "s" => Some(number),
        "m" | "min" => Some(number * 60.0),
        "h" => Some(number * 3600.0),
        _ => None,
    });
    let time = seconds.filter(|seconds| (1e-3..1e9).contains(seconds)).map(Duration::from_secs_f64);
    time.ok_or_else(|| "it takes a time above zero, such as 30, 500ms, 15m or 1h".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_decimal_or_binary_as_written() {
        for (text, bytes) in [
            ("123", 123),
            ("900MiB", 900 << 20),
            ("16GB", 16_000_000_000),
            ("1.5 gib", 3 << 29),
            ("2Gi", 2 << 30),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "GB", "0", "-1GB", "4 gigs", "inf", "NaN", "1e30", "1,5GB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_default_to_seconds() {
        for (text, millis) in [("2", 2000), ("0.5s", 500), ("250ms", 250), ("1h", 3_600_000)] {
            assert_eq!(parse_time(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "0", "-3", "soon", "1e99"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
