//! transformers' tokenizer classes, and what each assumes.

use serde_json::{Map, Value};

use crate::Major;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    T5,
    Byt5,
    Llama,
    CodeLlama,
    Gemma,
    Gpt2,
    GptNeox,
    Qwen,
    /// Qwen's, but a combining mark stays in its word.
    Qwen35,
    Cohere,
    /// Only transformers 4 has it.
    Bloom,
    /// RoBERTa's tokenizer, which BART uses too.
    Roberta,
    Bert,
    DistilBert,
    Mpnet,
    XlmRoberta,
    Camembert,
    Mbart,
    Mbart50,
    Nllb,
    Pegasus,
    Albert,
    /// That of DeBERTa-v2 and v3.
    Deberta,
    Siglip,
    Marian,
    M2m100,
    /// `PreTrainedTokenizerFast`, which transformers 5 calls `TokenizersBackend`: `tokenizer.json`
    /// as it stands.
    Plain,
}

/// The roles of special tokens that every class has, in the order in which new tokens get ids.
pub const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Code Llama's own roles, each with its usual token.
pub const INFILLING: [(&str, &str); 5] = [
    ("prefix_token", "▁<PRE>"),
    ("middle_token", "▁<MID>"),
    ("suffix_token", "▁<SUF>"),
    ("eot_token", "▁<EOT>"),
    ("fill_token", "<FILL_ME>"),
];

/// mBART-50's language codes, in the order of their ids. mBART has the first 25.
const LANGUAGES: &str = "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX \
    kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ \
    bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE \
    sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI";

/// M2M100's language codes, in the order of their ids.
const M2M100_LANGUAGES: &str = "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et \
    fa ff fi fr fy ga gd gl gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln \
    lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su \
    sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu";

/// The codes that M2M100's `language_codes` stands for, or `None` if it names no set of them.
pub fn m2m100_languages(config: &Map<String, Value>) -> Option<&'static str> {
    match config.get("language_codes").map_or(Some("m2m100"), Value::as_str)? {
        "m2m100" => Some(M2M100_LANGUAGES),
        "wmt21" => Some("en ha is ja cs ru zh de"),
        _ => None,
    }
}

impl Class {
    /// The class that `AutoTokenizer` chooses, or its name if it is not one of these.
    pub fn of<'a>(
        config: &'a Map<String, Value>,
        model: &'a Value,
        major: Major,
    ) -> Result<Self, &'a str> {
        let given = config.get("tokenizer_class").and_then(Value::as_str);
        let given = given.or(model["tokenizer_class"].as_str());
        let model_type = model["model_type"].as_str().unwrap_or_default();
        // transformers 5 overrides the class that these families state.
        if major == Major::Five && (given.is_none() || !config.contains_key("auto_map")) {
            match model_type {
                "mistral" | "mixtral" | "phi3" | "gpt_bigcode" | "granite" | "granitemoe"
                | "olmo2" => return Ok(Self::Plain),
                "qwen2" => return Ok(Self::Qwen),
                "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" => return Ok(Self::Qwen35),
                _ => {}
            }
        }
        let name = given.map(|name| name.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
        Ok(match name.unwrap_or(model_type) {
            // transformers 5 has no class for mT5 or BLOOM, and assumes none for Llama.
            "MT5" | "Bloom" | "bloom" | "llama" if major == Major::Five => Self::Plain,
            "T5" | "t5" | "MT5" | "mt5" => Self::T5,
            "ByT5" => Self::Byt5,
            "Llama" | "llama" | "mistral" | "mixtral" | "phi3" => Self::Llama,
            "CodeLlama" => Self::CodeLlama,
            "Gemma" | "gemma" | "gemma2" | "gemma3" | "gemma3_text" => Self::Gemma,
            "GPT2" | "gpt2" | "CodeGen" | "phi" | "gptj" | "gpt_bigcode" | "starcoder2" | "opt" => {
                Self::Gpt2
            }
            "GPTNeoX" | "gpt_neox" | "mpt" | "olmo2" => Self::GptNeox,
            "Qwen2" | "qwen2" | "qwen3" | "qwen3_moe" | "qwen3_next" => Self::Qwen,
            "Qwen3_5" | "qwen3_5" | "qwen3_5_text" | "qwen3_5_moe" | "qwen3_5_moe_text" => {
                Self::Qwen35
            }
            "Cohere" | "cohere" => Self::Cohere,
            "Bloom" | "bloom" => Self::Bloom,
            "Bart" | "bart" | "Roberta" | "roberta" | "LED" | "Longformer" => Self::Roberta,
            "distilbert" if major == Major::Five => Self::Bert,
            "DistilBert" | "distilbert" => Self::DistilBert,
            "Bert" | "bert" | "ConvBert" | "Electra" | "electra" | "MobileBert" => Self::Bert,
            "Albert" | "albert" => Self::Albert,
            "DebertaV2" | "deberta-v2" => Self::Deberta,
            "Siglip" | "siglip" => Self::Siglip,
            "Whisper" | "whisper" => Self::Gpt2,
            "MPNet" | "mpnet" => Self::Mpnet,
            "XLMRoberta" | "xlm-roberta" => Self::XlmRoberta,
            "Camembert" | "camembert" => Self::Camembert,
            "MBart" | "mbart" => Self::Mbart,
            "MBart50" => Self::Mbart50,
            "Nllb" => Self::Nllb,
            "M2M100" | "m2m_100" => Self::M2m100,
            "Pegasus" | "pegasus" => Self::Pegasus,
            "Marian" | "marian" => Self::Marian,
            "PreTrained" | "TokenizersBackend" | "CLIP" => Self::Plain,
            "Barthez" | "XGLM" if major == Major::Four => Self::Plain,
            _ => return given.map_or(Ok(Self::Plain), Err),
        })
    }

    /// The token that has a role unless the settings say otherwise.
    pub fn default_token(self, role: &str, major: Major) -> Option<&'static str> {
        const END: &str = "<|endoftext|>";
        const END_OF_TURN: &str = "<|END_OF_TURN_TOKEN|>";
        let tokens = match self {
            Self::T5 | Self::Byt5 | Self::Marian => ["", "</s>", "<unk>", "", "<pad>", "", ""],
            Self::Llama | Self::CodeLlama => ["<s>", "</s>", "<unk>", "", "", "", ""],
            Self::Gemma if major == Major::Four => ["<bos>", "<eos>", "<unk>", "", "<pad>", "", ""],
            Self::Gemma => ["<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"],
            Self::Roberta | Self::XlmRoberta | Self::Camembert | Self::Mbart | Self::Nllb => {
                ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"]
            }
            Self::Mbart50 => ["", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Mpnet => ["<s>", "</s>", "[UNK]", "</s>", "<pad>", "<s>", "<mask>"],
            Self::GptNeox if major == Major::Five => [END, END, END, "", "<|padding|>", "", ""],
            Self::Gpt2 | Self::GptNeox => [END, END, END, "", "", "", ""],
            Self::Qwen | Self::Qwen35 => ["", END, END, "", END, "", ""],
            Self::Cohere if major == Major::Four => {
                ["<BOS_TOKEN>", END_OF_TURN, "<UNK>", "", "", "", ""]
            }
            Self::Cohere => {
                ["<BOS_TOKEN>", END_OF_TURN, "<UNK>", "<SEP>", "<PAD>", "<CLS>", "<MASK_TOKEN>"]
            }
            Self::Bloom => ["<s>", "</s>", "<unk>", "", "<pad>", "", ""],
            Self::M2m100 => ["<s>", "</s>", "<unk>", "</s>", "<pad>", "", ""],
            Self::Bert | Self::DistilBert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Pegasus => ["", "</s>", "<unk>", "", "<pad>", "", "<mask_2>"],
            Self::Albert => ["[CLS]", "[SEP]", "<unk>", "[SEP]", "<pad>", "[CLS]", "[MASK]"],
            Self::Deberta => ["[CLS]", "[SEP]", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Siglip => ["", "</s>", "<unk>", "", "</s>", "", ""],
            Self::Plain => [""; 7],
        };
        let own: &[_] = match self {
            Self::CodeLlama => &INFILLING,
            Self::Pegasus => &[("mask_token_sent", "<mask_1>")],
            _ => &[],
        };
        let mut defaults = ROLES.into_iter().zip(tokens).chain(own.iter().copied());
        Some(defaults.find(|(name, _)| *name == role)?.1).filter(|token| !token.is_empty())
    }

    /// Whether transformers runs it in Python, and never reads the stages of `tokenizer.json`.
    pub fn is_slow(self) -> bool {
        matches!(self, Self::Byt5 | Self::Marian | Self::M2m100)
    }

    pub fn sentencepiece_file(self) -> Option<&'static str> {
        match self {
            Self::T5 | Self::Pegasus | Self::Albert | Self::Siglip => Some("spiece.model"),
            Self::Deberta => Some("spm.model"),
            Self::Llama | Self::CodeLlama => Some("tokenizer.model"),
            Self::XlmRoberta | Self::Camembert | Self::Mbart | Self::Mbart50 => {
                Some("sentencepiece.bpe.model")
            }
            _ => None,
        }
    }

    /// How the vocabulary spells the token of a language.
    pub fn language_token(self, code: &str) -> String {
        if self == Self::M2m100 { format!("__{code}__") } else { code.into() }
    }

    /// The language codes that mBART adds to its vocabulary as special tokens.
    pub fn languages(self) -> impl Iterator<Item = &'static str> {
        LANGUAGES.split(' ').take(match self {
            Self::Mbart => 25,
            Self::Mbart50 => usize::MAX,
            _ => 0,
        })
    }
}
