//! Every setting, declared once. Parsing, `--help`, `plimsoll settings` and the docs follow it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use batch::{Encoding, Format, Location, OutputFormat, Shard, Template};
use handler::Fallback;
use serde_json::{Map, Value};
use server::{BatchStrategy, Hosts, Origins, Platform, Url};
use tasks::{Compat, LongInput, Pool};

use super::declaration::{Declaration, FLAGS, Group, Variable, declare};
use super::given::{Given, Usage};
use super::kinds::*;

declare! {
    Model {
        /// A Hub id, a folder, a `.tar.gz`, or an `s3://` object or prefix. `SAGEMAKER_BASE_DIR`
        /// stands for the folder `model` below it.
        model: String = text("MODEL"), "/opt/ml/model",
            [HF_MODEL_ID, MODEL_ID, HF_MODEL_DIR, SAGEMAKER_BASE_DIR via model_below];
        /// The Hub branch, tag or commit.
        revision: Option<String> = text("REVISION"), "main",
            [HF_MODEL_REVISION, REVISION, HF_REVISION];
        /// The base of a model that is a LoRA adapter, in any form that `--model` takes. A Hub id
        /// may end in `@REVISION`.
        base_model: Option<String> = text("MODEL"), "the one that it lies beside or names", [];
        /// LoRA adapters to serve beside the model, separated by commas: each `NAME=PATH`, or a Hub
        /// id that is also its name. A Hub id may end in `@REVISION`.
        lora_adapters: Option<Vec<(String, String)>> = ADAPTERS, "those in the model's adapters/",
            [LORA_ADAPTERS];
        /// A small model with the same vocabulary, whose proposals the model verifies several at a
        /// time. It changes no answer. It has any form that `--model` takes, and a Hub id may end in `@REVISION`.
        draft_model: Option<String> = text("MODEL"), "the one in the model's draft-model/, if any", [];
        /// Such as `summarization`, `translation_XX_to_YY`, `text-classification` or
        /// `sentence-embeddings`. docs/tasks.md lists them all.
        task: Option<String> = text("TASK"), "from the architecture", [HF_TASK];
        /// The token for private and gated models.
        hf_token: Option<String> = SECRET_TEXT, "the Hub's saved login",
            [HF_TOKEN, HF_API_TOKEN, HUGGING_FACE_HUB_TOKEN, HF_HUB_TOKEN];
        /// Where downloads are kept. Python's Hub library shares it.
        cache_dir: Option<PathBuf> = FOLDER, "hub below HF_HOME",
            [HF_HUB_CACHE, HUGGINGFACE_HUB_CACHE];
        /// Use only what is in the cache.
        offline: bool = BOOL, "false", [HF_HUB_OFFLINE, TRANSFORMERS_OFFLINE];
        /// The most that an archive or an S3 prefix may unpack to.
        max_unpacked_size: Option<usize> = SIZE, "100 times the archive, at least 1GiB", [];
    }
    Models {
        /// A TOML file with a table of settings for each model's name, or a folder, archive or
        /// `s3://` address that holds one as `models.toml`. docs/several-models.md describes it.
        models: Option<String> = text("FILE"), "the models.toml that --model holds, if any", [];
    }
    Hardware {
        /// `auto`, `cpu`, `cuda`, or some GPUs as `cuda:0,1`. `emulated:N` runs the CUDA kernels on
        /// the CPU, for tests.
        device: Device = DEVICE, "auto", [];
        /// `auto`, `float32`, `bfloat16` or `float16`, for the weights and the cache. `auto` is
        /// the checkpoint's, or 16 bits on a GPU or with `--quantize`.
        dtype: Dtype = DTYPE, "auto", [DTYPE];
        /// `int8`, `int4`, `auto` (only if needed to fit) or `none`. TGI's `bitsandbytes`, `eetq`
        /// and `fp8` mean `int8`, and its `bitsandbytes-nf4` and `bitsandbytes-fp4` mean `int4`. Its
        /// `gptq`, `awq`, `marlin` and `compressed-tensors` only require a checkpoint that is quantized.
        quantize: Rounding = ROUNDING, "none", [HF_MODEL_QUANTIZE, QUANTIZE];
        /// `auto` follows `--dtype`. `fp8_e4m3` (or `fp8`) and `fp8_e5m2` halve the KV cache, at some cost in
        /// quality.
        kv_cache_dtype: CacheDtype = CACHE_DTYPE, "auto", [KV_CACHE_DTYPE];
        /// Memory for the whole server: bytes, or such as `900MiB` or `16GB`.
        memory: Option<usize> = SIZE, "the container's limit, else what is free", [];
        /// The share of that memory for bodies, answers, tokenizing and connections.
        edge_memory: Option<usize> = SIZE, "from the limits", [];
        /// Memory for each GPU. One size stands for all.
        gpu_memory: Option<Vec<usize>> = SIZES, "all", [];
        /// GPUs that one copy of the model spans; the rest hold further copies. `SM_NUM_GPUS` also
        /// selects TGI's dialect.
        num_shard: Option<usize> = COUNT_OR_ZERO, "as few as serve well", [SM_NUM_GPUS, NUM_SHARD];
        /// Threads that compute.
        threads: Option<usize> = COUNT, "the CPUs that the container may use", [];
        /// Use the kernels for a lesser instruction set than the processor has. A wrong name
        /// lists those available.
        cpu_kernels: Option<String> = text("NAME"), "the fastest", [];
        /// How long the engine may compute one step before it counts as hung, and is replaced.
        step_timeout: Option<Duration> = TIME, "1m, and 1m more for each GiB of the model", [];
    }
    Limits {
        /// The longest input, in tokens. If it cannot be met, the start is refused.
        max_input_tokens: Option<usize> = COUNT, "from the model and the memory",
            [MAX_INPUT_TOKENS, MAX_INPUT_LENGTH];
        /// The most tokens of input and output in one request. If it cannot be met, the start is
        /// refused.
        max_total_tokens: Option<usize> = COUNT, "from the model and the memory",
            [MAX_TOTAL_TOKENS];
        /// A ceiling on the tokens that the cache holds, lowered to what fits.
        max_batch_total_tokens: Option<usize> = COUNT, "from the model and the memory",
            [MAX_BATCH_TOTAL_TOKENS];
        /// A ceiling on the input tokens in one step, lowered to what fits.
        max_batch_prefill_tokens: Option<usize> = COUNT, "from the model and the memory",
            [MAX_BATCH_PREFILL_TOKENS, MAX_BATCH_TOKENS];
        /// A ceiling on the requests in one step.
        max_batch_size: Option<usize> = COUNT, "from the memory", [MAX_BATCH_SIZE, MAX_BATCH_REQUESTS];
        /// Requests in progress at once. More wait in the queue, or get a 429 if it is full.
        max_concurrent_requests: Option<usize> = COUNT, "128", [MAX_CONCURRENT_REQUESTS];
        /// Compute a prefix that prompts have in common only once. It changes no answer, and has
        /// no effect on a model with an encoder.
        prefix_caching: bool = BOOL, "true", [PREFIX_CACHING];
        /// The most tokens that a request may draft and verify in one step, where that is expected to
        /// save time. It changes no answer. 0 turns all speculation off.
        speculate: usize = COUNT_OR_ZERO, "8", [SPECULATE];
        /// Plan slots for adapters that are loaded later, even if there is none at the start.
        enable_lora: bool = BOOL, "false", [OPTION_ENABLE_LORA];
        /// The slots for adapters, and so the most adapters in one step. Others wait their turn.
        max_loras: Option<usize> = COUNT_OR_ZERO, "one for each adapter, from 4 to 8", [OPTION_MAX_LORAS];
        /// The largest rank that a slot holds.
        max_lora_rank: Option<usize> = COUNT, "the largest at the start, at least 16", [OPTION_MAX_LORA_RANK];
    }
    Requests {
        /// Whose defaults and errors `/invocations` and `/` follow: `toolkit`, `tgi`, `tei` or `auto`.
        compat: Compat = named::<Compat>("DIALECT"), "auto", [];
        /// What becomes of an input over the limit, unless its request says: `refuse`,
        /// `truncate`, `chunk`, or `auto` for the task's own way. `AUTO_TRUNCATE` is true for `truncate`,
        /// and false for `refuse`.
        long_input: LongInput = named::<LongInput>("POLICY"), "auto", [AUTO_TRUNCATE via cuts_or_refuses];
        /// Default parameters for every request and record, as a JSON object. A request's or
        /// record's own parameters override them.
        parameters: Map<String, Value> = PARAMETERS, "{}", [];
        /// The `choices` of every request and record, separated by commas: the answer is the likeliest
        /// of these whole texts, and each gets a score. For a comma or an outer space in one, give a JSON list.
        choices: Option<Vec<String>> = CHOICES, "none", [];
        /// The longest list of inputs in one request.
        max_inputs: usize = COUNT, "16384", [];
        /// The largest `best_of`.
        max_best_of: usize = COUNT, "2", [MAX_BEST_OF];
        /// The most stop strings in one request.
        max_stop_sequences: Option<usize> = COUNT_OR_ZERO, "4; 32 in OpenAI's API",
            [MAX_STOP_SEQUENCES];
        /// The largest `top_n_tokens` or `top_logprobs`.
        max_top_n_tokens: Option<usize> = COUNT_OR_ZERO, "5; 20 in OpenAI's API", [MAX_TOP_N_TOKENS];
        /// The share of the vocabulary that `watermark` favors after each token.
        watermark_gamma: f64 = SHARE, "0.5", [WATERMARK_GAMMA];
        /// What `watermark` adds to the logits of those tokens.
        watermark_delta: f64 = LOGIT_BIAS, "2.0", [WATERMARK_DELTA];
        /// Refuse `grammar` and `response_format`.
        disable_grammar_support: bool = BOOL, "false", [DISABLE_GRAMMAR_SUPPORT];
        /// The most memory that one grammar or one chat's template may take. The plan holds one
        /// and a half times this.
        helper_memory: usize = SIZE, "20MiB", [];
        /// The most processor time for compiling a grammar, for one of its tokens, or for a chat's
        /// template.
        helper_timeout: Duration = TIME, "5s", [];
        /// Threads that tokenize, and processes that decode small images or recordings.
        validation_workers: usize = COUNT, "2", [VALIDATION_WORKERS, TOKENIZATION_WORKERS];
        /// How the tokens' vectors become an embedding: `cls`, `mean`, `last-token`, or `splade` for
        /// a sparse one.
        pooling: Option<Pool> = named::<Pool>("METHOD"), "the model's", [POOLING];
        /// The text that goes before an input to embed, unless its request names a prompt.
        default_prompt: Option<String> = text("TEXT"), "the model's", [DEFAULT_PROMPT];
        /// The same, by its name among the model's prompts.
        default_prompt_name: Option<String> = text("NAME"), "the model's", [DEFAULT_PROMPT_NAME];
        /// The largest image. The plan holds 12 bytes for each of these pixels.
        max_image_pixels: usize = COUNT, "32000000", [];
        /// The longest recording. The plan holds its spectrogram: 32 to 51 kB for each second.
        max_audio_seconds: usize = COUNT, "3600", [];
    }
    Python {
        /// The script that answers requests: a name in the model's `code/`, a file's path, or
        /// `none`.
        handler: Option<String> = text("SCRIPT"), "code/inference.py, else handler.py",
            [SAGEMAKER_PROGRAM, HF_DEFAULT_PIPELINE_NAME];
        /// Run Python that came with a Hub download: a handler, or in the fallback a model's own
        /// classes.
        trust_remote_code: bool = BOOL, "false",
            [HF_TRUST_REMOTE_CODE, HF_MODEL_TRUST_REMOTE_CODE, TRUST_REMOTE_CODE];
        /// When transformers serves a model: `auto` (if the engine lacks its architecture or
        /// task), `never` or `always`.
        fallback: Fallback = named::<Fallback>("WHEN"), "auto", [];
        /// The interpreter for handlers and the fallback.
        python: String = text("PROGRAM"), "python3", [];
        /// Python processes. Each loads its own model, unless the engine has it.
        handler_workers: Option<usize> = COUNT, "1; for hooks on the engine, more as needed", [
            SAGEMAKER_MODEL_SERVER_WORKERS via unless_zero,
            MMS_DEFAULT_WORKERS_PER_MODEL via unless_zero
        ];
        /// Requests that share one of those processes while they wait for the engine. Above 1,
        /// hooks must keep nothing of a request in a global.
        handler_concurrency: usize = COUNT, "1", [];
        /// How long Python may run for one request before it counts as hung, and is replaced.
        handler_timeout: Option<Duration> = TIME, "the server's deadline, else 1h", [];
        /// Let a pipeline fetch an image, audio or video that a request gives as a URL. The engine
        /// fetches nothing, so the fallback then serves any model for those.
        allow_input_urls: bool = BOOL, "false", [];
        /// Read an image, audio or video that a request gives as a path on this machine.
        allow_input_paths: bool = BOOL, "false", [];
    }
    Server {
        /// Start with no model, and load and unload them through `/models`.
        multi_model: bool = BOOL, "false", [SAGEMAKER_MULTI_MODEL];
        /// The only folder from which `/models` and `/adapters` load.
        models_dir: Option<PathBuf> = FOLDER,
            "/opt/ml/models, or for adapters /opt/ml; SAGEMAKER_BASE_DIR moves both", [];
        /// The address to listen on; `0.0.0.0` is every interface. `HOSTNAME` counts only if it
        /// is an IP address.
        host: IpAddr = ADDRESS, "127.0.0.1", [HOSTNAME via if_address];
        /// The port to listen on. With 0 the system picks one, and the log names it.
        port: u16 = PORT, "8080", [SAGEMAKER_BIND_TO_PORT, PORT];
        /// Whose time limits to keep: `sagemaker` (an endpoint), `batch-transform` or `other`.
        platform: Option<Platform> = PLATFORM,
            "sagemaker if /opt/ml exists or a SAGEMAKER_ variable is set",
            [SAGEMAKER_BATCH via if_batch];
        /// The other origins whose pages may call the server, separated by commas, or `*` for all.
        cors_allow_origin: Origins = named::<Origins>("ORIGINS"), "none",
            [CORS_ALLOW_ORIGIN, MMS_CORS_ALLOWED_ORIGIN];
        /// The public names that `Host` may hold when `--host` is a loopback address, as behind a
        /// proxy on the same machine. Separated by commas, or `*` for all.
        allow_host: Hosts = named::<Hosts>("NAMES"), "none", [];
        /// The largest request body. `SAGEMAKER_MAX_PAYLOAD_IN_MB` counts MiB, and its 0 means
        /// 100.
        payload_limit: Option<usize> = SIZE, "25MiB, or what --edge-memory can parse",
            [SAGEMAKER_MAX_PAYLOAD_IN_MB via payload, PAYLOAD_LIMIT, MMS_MAX_REQUEST_SIZE];
        /// Requests that may wait for one of the `--max-concurrent-requests` places.
        max_queued_requests: Option<usize> = COUNT_OR_ZERO,
            "256, or 512 on SageMaker; 0 if --max-concurrent-requests is set, and off SageMaker with --max-connections or --compat tgi", [MMS_JOB_QUEUE_SIZE];
        /// Open connections. At the limit, a new one replaces the one that has been idle longest.
        max_connections: Option<usize> = COUNT, "128 more than the requests that run or wait, or 384 more on SageMaker; at least 384 more than run", [];
        /// The most prompts in one request to `/v1/completions`, instances to `/vertex`, or inputs to
        /// TEI's routes.
        max_client_batch_size: Option<usize> = COUNT, "2048 prompts; 4 instances; 32 inputs with --compat tei",
            [MAX_CLIENT_BATCH_SIZE];
        /// When a request ends with a 504: seconds, or such as `500ms`, `15m` or `1h`. Raise it
        /// for an asynchronous endpoint. The two variables that end in `TIMEOUT` count minutes.
        deadline: Option<Duration> = TIME, "58s on SageMaker, 590s in batch transform, else 1h", [
            SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS,
            SAGEMAKER_MODEL_SERVER_TIMEOUT via minutes,
            MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS,
            MMS_DEFAULT_RESPONSE_TIMEOUT via minutes
        ];
        /// When a streamed answer ends with an error event, in the same units as `--deadline`.
        stream_deadline: Option<Duration> = TIME,
            "470s on SageMaker if no deadline is set, else the deadline", [];
        /// How long a connection may take to send its next request's headers.
        idle_timeout: Duration = TIME, "75s", [];
        /// How long a client may stop sending its body or reading its answer.
        stall_timeout: Duration = TIME, "20s", [];
        /// How long requests may go on after SIGTERM. SageMaker kills the container at 30 s.
        graceful_termination_timeout: Duration = TIME, "25s", [GRACEFUL_TERMINATION_TIMEOUT];
        /// What `/execution-parameters` asks for: `SINGLE_RECORD` or `MULTI_RECORD`.
        batch_strategy: Option<BatchStrategy> = BATCH_STRATEGY, "SINGLE_RECORD",
            [SAGEMAKER_BATCH_STRATEGY];
        /// The parallel requests that `/execution-parameters` asks for.
        max_concurrent_transforms: Option<usize> = COUNT, "up to 16",
            [SAGEMAKER_MAX_CONCURRENT_TRANSFORMS via unless_zero];
        /// The value of the `x-compute-type` header.
        compute_type: Option<String> = HEADER, "cpu+optimized or gpu+optimized", [COMPUTE_TYPE];
        /// An OpenTelemetry collector, which gets a span for each request.
        otlp_endpoint: Option<Url> = URL, "none", [OTLP_ENDPOINT];
        /// What that collector takes: `grpc` or `http/protobuf`.
        otlp_protocol: String = text("PROTOCOL"), "grpc",
            [OTEL_EXPORTER_OTLP_TRACES_PROTOCOL, OTEL_EXPORTER_OTLP_PROTOCOL];
        /// The service that those spans name.
        otlp_service_name: String = text("NAME"), "text-generation-inference.router",
            [OTLP_SERVICE_NAME];
    }
    Prompts {
        /// The system prompt, for a model with a chat template. A chat may bring its own.
        system: Option<String> = text("TEXT"), "the template's", [];
        /// Send a text as it is, and not as the user's turn of a chat.
        raw: bool = BOOL, "false", [];
    }
    Batch {
        /// The records: a file, a folder, `s3://BUCKET/KEY`, or `-` for standard input. For a model
        /// that takes images or recordings, each in a folder is a record.
        input: Option<Location> = named::<Location>("IN"), "none", [];
        /// Where their answers go: a file, `s3://BUCKET/KEY`, or `-` for standard output. The
        /// word shard in braces stands for the shard's number.
        output: Option<Location> = named::<Location>("OUT"), "none", [];
        /// The column or key that holds the prompt, in any letter case.
        column: Option<String> = text("NAME"), "the obvious one", [];
        /// The prompt as text, with the names of columns in braces.
        template: Option<Template> = named::<Template>("TEXT"), "none", [];
        /// The column or key that is copied to each line as `id`.
        id_column: Option<String> = text("NAME"), "id", [];
        /// `jsonl`, `json`, `csv`, `tsv`, `lines` or `parquet`.
        input_format: Option<Format> = named::<Format>("FORMAT"), "from the name or the content", [];
        /// The encoding of input that has no byte-order mark, such as `windows-1251`.
        encoding: Option<&'static Encoding> = ENCODING, "from the content", [];
        /// The line of a table that names its columns, from 1.
        header_line: Option<usize> = COUNT, "the first that names the prompt", [];
        /// The most memory that decoding Parquet may take. The plan holds what the input needs.
        parquet_memory: Option<usize> = SIZE, "a quarter of the memory", [];
        /// `jsonl`, `csv`, `tsv`, `parquet`, `npy`, or `openai` for the shape of OpenAI's batch files.
        output_format: Option<OutputFormat> = named::<OutputFormat>("FORMAT"),
            "from the name, else jsonl", [];
        /// With a record's index, this gives the seed of its samples.
        seed: Option<u64> = SEED, "0", [];
        /// Answer only every Nth record, from the Ith on. I counts from 0.
        shard: Option<Shard> = named::<Shard>("I/N"), "0/1", [];
        /// The N of `--shard` in a Kubernetes indexed Job, whose `JOB_COMPLETION_INDEX` is the I.
        shards: Option<usize> = COUNT, "none", [];
        /// Answer the records in error of a finished output again. Other settings may differ.
        retry_errors: bool = BOOL, "false", [];
        /// Delete the output and its progress, and start again.
        overwrite: bool = BOOL, "false", [];
        /// Try so many records, spread over the input, and report on them. `--output` is then optional.
        limit: Option<usize> = COUNT, "none", [];
        /// Try the records again with these flags added, such as `'--quantize int8'`, and report what changed.
        compare: Option<String> = text(FLAGS), "none", [];
        /// Send the records to this running server, instead of loading a model.
        url: Option<Url> = URL, "none", [];
        /// Send the records to the SageMaker endpoint of this name.
        endpoint: Option<String> = text("NAME"), "none", [];
        /// The longest outage of that server or endpoint to wait out.
        patience: Duration = TIME, "30m", [];
    }
    Deploy {
        /// The container's image, in ECR.
        image: Option<String> = text("URI"), "none", [];
        /// The execution role that SageMaker assumes.
        role: Option<String> = text("ARN"), "none", [];
        /// Where the model is uploaded: a bucket's name, or `s3://BUCKET/FOLDER`. Without it, each
        /// instance downloads a Hub model for itself.
        bucket: Option<String> = text("BUCKET"), "none", [];
    }
    Aws {
        /// The region of the endpoint or job, for `deploy`, `status`, `logs`, `invoke` and `undeploy`.
        region: Option<String> = REGION, "AWS_REGION, or the profile's", [];
    }
    Access {
        /// Require `Authorization: Bearer KEY` on every route that reads a body. `batch --url`
        /// sends it, unless it comes from `API_KEY`.
        api_key: Option<String> = SECRET_TEXT, "none", [API_KEY];
    }
    Logs {
        /// `error`, `warn`, `info`, `debug` or `trace`; or a filter such as `warn,request=info`.
        /// `SAGEMAKER_CONTAINER_LOG_LEVEL` holds one of Python's numbers.
        log_level: String = LOG_FILTER, "info",
            [LOG_LEVEL, SAGEMAKER_CONTAINER_LOG_LEVEL via python_level];
        /// Write each line of the log as a JSON object.
        json_output: bool = BOOL, "false", [JSON_OUTPUT];
    }
}

impl Settings {
    pub fn read(given: &Given) -> Result<Self, Usage> {
        let mut settings = Self::read_each(given)?;
        if let Some(choices) = &settings.choices
            && settings.parameters.insert("choices".into(), choices.clone().into()).is_some()
        {
            return Err(Usage(
                "--choices and `choices` in --parameters cannot both be given".into(),
            ));
        }
        Ok(settings)
    }
}

fn model_below(base: &str) -> Option<String> {
    Some(format!("{}/model", base.trim_end_matches('/')))
}

/// Docker and shells set `HOSTNAME` to the machine's name.
fn if_address(name: &str) -> Option<String> {
    name.parse::<IpAddr>().is_ok().then(|| name.to_owned())
}

fn if_batch(switch: &str) -> Option<String> {
    (parse_switch(switch) == Ok(true)).then(|| "batch-transform".to_owned())
}

/// Zero asks for no limit, and 100 is the highest that a job can state.
fn payload(mebibytes: &str) -> Option<String> {
    Some(format!("{}MiB", if mebibytes == "0" { "100" } else { mebibytes }))
}

fn cuts_or_refuses(switch: &str) -> Option<String> {
    Some(
        parse_switch(switch)
            .map_or(switch, |cuts| if cuts { "truncate" } else { "refuse" })
            .to_owned(),
    )
}

fn minutes(count: &str) -> Option<String> {
    Some(format!("{count}m"))
}

fn unless_zero(count: &str) -> Option<String> {
    (count != "0").then(|| count.to_owned())
}

fn python_level(level: &str) -> Option<String> {
    let name = match level.parse::<u8>() {
        Ok(..=10) => "debug",
        Ok(11..=20) => "info",
        Ok(21..=30) => "warn",
        Ok(_) => "error",
        Err(_) => level,
    };
    Some(name.to_owned())
}
