//! The old containers' variables that are not settings of ours, and what becomes of each.

use super::given::Environment;
use super::kinds::parse_switch;
use super::table::DECLARATIONS;

#[derive(Clone, Copy)]
pub enum Treatment {
    /// Read somewhere other than in the settings.
    Honoured,
    /// Reported at start-up.
    NoEffect,
    /// Stops the start, unless its value switches the feature off.
    Refused,
}

pub struct Foreign {
    /// The variables' names. A final `*` stands for any ending.
    pub names: &'static [&'static str],
    pub treatment: Treatment,
    pub reason: &'static str,
}

const fn honoured(names: &'static [&'static str], reason: &'static str) -> Foreign {
    Foreign { names, treatment: Treatment::Honoured, reason }
}

const fn no_effect(names: &'static [&'static str], reason: &'static str) -> Foreign {
    Foreign { names, treatment: Treatment::NoEffect, reason }
}

const fn refused(names: &'static [&'static str], reason: &'static str) -> Foreign {
    Foreign { names, treatment: Treatment::Refused, reason }
}

/// TGI's launcher takes these as flags too.
const LAUNCHER: &[Foreign] = &[
    refused(
        &["ROPE_SCALING", "ROPE_FACTOR"],
        "rope scaling comes from the model; set `rope_scaling` in its config.json",
    ),
    refused(
        &["TOKENIZER_CONFIG_PATH"],
        "the tokenizer comes from the model; put that tokenizer_config.json in its folder",
    ),
    refused(
        &["WEIGHTS_CACHE_OVERRIDE"],
        "weights come from the model; give their folder, with its config.json, as --model",
    ),
    no_effect(&["SHARDED"], "a model is split when it must be, or as --num-shard says"),
    no_effect(&["CUDA_GRAPHS", "ENABLE_CUDA_GRAPHS"], "the sizes of CUDA graphs are fixed"),
    no_effect(&["CUDA_MEMORY_FRACTION"], "give the size as --gpu-memory"),
    no_effect(
        &["WAITING_SERVED_RATIO", "MAX_WAITING_TOKENS"],
        "a waiting request joins the batch at the first step that has room",
    ),
    no_effect(&["PROMETHEUS_PORT"], "metrics are at /metrics on the server's own port"),
    no_effect(&["SHARD_UDS_PATH", "MASTER_ADDR", "MASTER_PORT"], "there are no shard processes"),
    no_effect(&["DISABLE_CUSTOM_KERNELS"], "kernels are chosen for the processor"),
    no_effect(&["USAGE_STATS"], "no usage statistics are ever sent"),
    no_effect(&["ENABLE_PREFILL_LOGPROBS"], "`decoder_input_details` always works"),
    no_effect(
        &[
            "NGROK",
            "NGROK_AUTHTOKEN",
            "NGROK_EDGE",
            "NGROK_DOMAIN",
            "NGROK_USERNAME",
            "NGROK_PASSWORD",
        ],
        "no tunnel is opened",
    ),
];

const OTHERS: &[Foreign] = &[
    honoured(&["HF_HOME"], "the Hub's cache and saved token are below it"),
    honoured(&["HF_ENDPOINT"], "the address of the Hub"),
    refused(
        &["SAGEMAKER_HANDLER"],
        "put hooks in each model's code/inference.py, or use --handler",
    ),
    refused(
        &["MMS_KEYSTORE", "MMS_PRIVATE_KEY_FILE", "MMS_CERTIFICATE_FILE"],
        "the server speaks plain HTTP; end TLS in front of it",
    ),
    no_effect(&["MMS_NUMBER_OF_GPU"], "choose GPUs with --device"),
    no_effect(&["MMS_MAX_RESPONSE_SIZE"], "answers are bounded by the token limits"),
    no_effect(&["MMS_PRELOAD_MODEL"], "the model is always loaded before /ping says 200"),
    no_effect(&["MMS_*", "SAGEMAKER_MODEL_SERVER_VMARGS"], "there is no Java model server"),
    no_effect(&["SAGEMAKER_STARTUP_TIMEOUT"], "the port opens at once, and loading has no limit"),
    no_effect(
        &["SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT"],
        "as in the toolkit, a request without Accept is answered in JSON",
    ),
    no_effect(&["SAGEMAKER_SAFE_PORT_RANGE"], "only one port is opened"),
    no_effect(&["SAGEMAKER_REGION"], "the server calls no AWS service"),
    no_effect(&["SAGEMAKER_SUBMIT_DIRECTORY"], "a handler comes from the model's code/"),
    no_effect(&["CA_REPOSITORY_ARN"], "give the index for requirements.txt as PIP_INDEX_URL"),
    no_effect(&["HF_OPTIMUM_BATCH_SIZE", "HF_OPTIMUM_SEQUENCE_LENGTH"], "it is for Inferentia"),
    no_effect(&["HF_HUB_ENABLE_HF_TRANSFER"], "downloads use the built-in Hub client"),
    no_effect(&["PREFILL_CHUNKING"], "long prompts are always computed in slices"),
    no_effect(&["ATTENTION", "USE_FLASH_ATTENTION"], "attention is always tiled and paged"),
    no_effect(&["TGI_WIGGLE_ROOM"], "memory is planned exactly; see --memory"),
    no_effect(
        &["MAX_IMAGE_FETCH_SIZE"],
        "only the fallback fetches images; see --allow-input-urls",
    ),
    no_effect(&["MESSAGES_API_ENABLED"], "/invocations always takes `messages`"),
    // TEI's.
    no_effect(&["DENSE_PATH"], "Dense modules come from the model's modules.json"),
    no_effect(&["SERVED_MODEL_NAME"], "a request may give any name as its `model`"),
    // Those of AWS's LMI and vLLM containers.
    refused(&["SM_VLLM_API_KEY"], "the server would be open to all; give the key as API_KEY"),
    no_effect(&["OPTION_MODEL_ID", "SM_VLLM_MODEL"], "give the model as HF_MODEL_ID"),
    no_effect(&["OPTION_MAX_MODEL_LEN", "SM_VLLM_MAX_MODEL_LEN"], "give it as MAX_TOTAL_TOKENS"),
    no_effect(
        &[
            "OPTION_TENSOR_PARALLEL_DEGREE",
            "TENSOR_PARALLEL_DEGREE",
            "SM_VLLM_TENSOR_PARALLEL_SIZE",
        ],
        "give it as NUM_SHARD",
    ),
    no_effect(
        &["OPTION_*", "SM_VLLM_*"],
        "it is for the LMI or vLLM container; `plimsoll settings` lists this one's",
    ),
];

pub fn all() -> impl Iterator<Item = &'static Foreign> {
    LAUNCHER.iter().chain(OTHERS)
}

pub fn launcher_variables() -> impl Iterator<Item = &'static str> {
    LAUNCHER.iter().flat_map(|foreign| foreign.names).copied()
}

/// What there is to say about a variable. It never holds the value, which may be a secret.
#[derive(Debug, PartialEq, Eq)]
pub enum Remark {
    Warning(String),
    Refusal(String),
}

pub fn review(environment: &Environment) -> Vec<Remark> {
    let settings: Vec<String> = DECLARATIONS.iter().flat_map(|s| s.variables()).collect();
    let others = environment.iter().filter(|(name, _)| !settings.contains(name));
    others
        .filter_map(|(name, value)| match all().find(|foreign| foreign.covers(name)) {
            Some(foreign) => foreign.remark(name, value),
            None => near_miss(name, &settings).map(Remark::Warning),
        })
        .collect()
}

impl Foreign {
    fn covers(&self, name: &str) -> bool {
        let matches = |known: &&str| match known.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => *known == name,
        };
        self.names.iter().any(matches)
    }

    fn remark(&self, name: &str, value: &str) -> Option<Remark> {
        let reason = self.reason;
        match self.treatment {
            Treatment::Honoured => None,
            Treatment::NoEffect => Some(Remark::Warning(format!("{name} has no effect: {reason}"))),
            Treatment::Refused if parse_switch(value) == Ok(false) => None,
            Treatment::Refused => {
                Some(Remark::Refusal(format!("{name} cannot be honoured: {reason}")))
            }
        }
    }
}

fn near_miss(name: &str, settings: &[String]) -> Option<String> {
    let foreign = all().flat_map(|foreign| foreign.names).filter(|known| !known.ends_with('*'));
    let spelling = name.to_uppercase().replace('-', "_");
    let (similarity, nearest) = (settings.iter().map(String::as_str).chain(foreign.copied()))
        .map(|known| (strsim::normalized_damerau_levenshtein(&spelling, known), known))
        .max_by(|a, b| a.0.total_cmp(&b.0))?;
    // A name that starts like ours was probably meant for us, so it may be further off.
    let prefixes = ["PLIMSOLL_", "HF_MODEL", "MAX_", "SM_NUM", "SAGEMAKER_"];
    let meant_for_us = prefixes.iter().any(|prefix| spelling.starts_with(prefix));
    if similarity > if meant_for_us { 0.7 } else { 0.8 } {
        Some(format!("{name} is not a setting and has no effect; did you mean {nearest}?"))
    } else {
        let hint = "is not a setting and has no effect; `plimsoll settings` lists them";
        spelling.starts_with("PLIMSOLL_").then(|| format!("{name} {hint}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remarks(variables: &[(&str, &str)]) -> Vec<Remark> {
        review(&variables.iter().map(|&(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn near_misses_get_the_right_suggestion() {
        for (typed, meant) in [
            ("MAX_INPUT_TOKEN", "MAX_INPUT_TOKENS"),
            ("HF_MODEL_QUANTISE", "HF_MODEL_QUANTIZE"),
            ("HF_MODEL", "HF_MODEL_ID"),
            ("SM_NUM_GPU", "SM_NUM_GPUS"),
            ("NUM_SHARDS", "NUM_SHARD"),
            ("hf_task", "HF_TASK"),
            ("HF_TAKS", "HF_TASK"),
            ("PLIMSOL_MEMORY", "PLIMSOLL_MEMORY"),
        ] {
            let [Remark::Warning(warning)] = &remarks(&[(typed, "1")])[..] else {
                panic!("no suggestion for {typed}");
            };
            assert!(warning.ends_with(&format!("did you mean {meant}?")), "{warning}");
        }
    }

    #[test]
    fn an_ordinary_environment_draws_no_remark() {
        let names = "PATH HOME LANG LC_CTYPE PWD HOSTTYPE SHLVL TERM AWS_REGION HF_HUB_DISABLE_XET \
                     HF_HUB_ETAG_TIMEOUT HF_DATASETS_CACHE CUDA_VERSION SSL_CERT_FILE VERSION";
        let variables: Vec<_> = names.split(' ').map(|name| (name, "1")).collect();
        assert_eq!(remarks(&variables), []);
    }

    #[test]
    fn other_containers_variables_are_reported() {
        for name in ["OPTION_ROLLING_BATCH", "SM_VLLM_MODEL", "DENSE_PATH"] {
            let remarks = remarks(&[(name, "1")]);
            assert!(matches!(&remarks[..], [Remark::Warning(text)] if text.starts_with(name)));
        }
        assert!(matches!(remarks(&[("SM_VLLM_API_KEY", "key")])[..], [Remark::Refusal(_)]));
    }

    #[test]
    fn a_feature_that_is_switched_off_is_not_refused() {
        assert_eq!(remarks(&[("ROPE_SCALING", "false")]), []);
        assert!(matches!(remarks(&[("ROPE_SCALING", "true")])[..], [Remark::Refusal(_)]));
    }

    #[test]
    fn no_variable_is_declared_twice() {
        let foreign = all().flat_map(|foreign| foreign.names).map(|name| name.to_string());
        let mut names: Vec<_> =
            DECLARATIONS.iter().flat_map(|setting| setting.variables()).chain(foreign).collect();
        names.sort();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}
