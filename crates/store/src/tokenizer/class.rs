//! transformers' tokenizer classes, and what each assumes.

use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    T5,
    Llama,
    Bart,
    Gpt2,
    Bert,
    XlmRoberta,
    Mbart,
    Mbart50,
    Pegasus,
    Marian,
    /// These two are read only from `tokenizer.json`.
    Fairseq,
    Qwen,
    /// `PreTrainedTokenizerFast`: `tokenizer.json` as it stands.
    Plain,
}

/// In the order of their ids. mBART has the first 25.
const LANGUAGES: &str = "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX \
    kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ \
    bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE \
    sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI";

impl Class {
    /// Or the name that is given, if it is unknown.
    pub fn of<'a>(config: &'a Map<String, Value>, model: &'a Value) -> Result<Self, &'a str> {
        let given = config.get("tokenizer_class").and_then(Value::as_str);
        let given = given.or(model["tokenizer_class"].as_str());
        let name = given.map(|name| name.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
        Ok(match name.or(model["model_type"].as_str()).unwrap_or_default() {
            "T5" | "t5" | "MT5" | "mt5" => Self::T5,
            "Llama" | "llama" | "CodeLlama" | "mistral" => Self::Llama,
            "Bart" | "bart" | "Roberta" | "roberta" => Self::Bart,
            "GPT2" | "gpt2" => Self::Gpt2,
            "Bert" | "bert" | "DistilBert" | "distilbert" | "Electra" => Self::Bert,
            "XLMRoberta" | "xlm-roberta" => Self::XlmRoberta,
            "MBart" | "mbart" => Self::Mbart,
            "MBart50" => Self::Mbart50,
            "Pegasus" | "pegasus" => Self::Pegasus,
            "Marian" | "marian" => Self::Marian,
            "MPNet" | "mpnet" | "Camembert" | "camembert" => Self::Fairseq,
            "Qwen2" | "qwen2" | "qwen3" => Self::Qwen,
            "PreTrained" | "TokenizersBackend" => Self::Plain,
            _ => return given.map_or(Ok(Self::Plain), Err),
        })
    }

    /// The tokens for beginning, end, unknown, separator, padding, class and mask, or nothing.
    pub fn default_tokens(self) -> [&'static str; 7] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::T5 | Self::Marian => ["", "</s>", "<unk>", "", "<pad>", "", ""],
            Self::Llama => ["<s>", "</s>", "<unk>", "", "", "", ""],
            Self::Bart | Self::XlmRoberta | Self::Mbart => {
                ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"]
            }
            Self::Mbart50 => ["", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Fairseq => ["<s>", "</s>", "", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Gpt2 => [END, END, END, "", "", "", ""],
            Self::Qwen => ["", END, END, "", END, "", ""],
            Self::Bert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Pegasus => ["", "</s>", "<unk>", "", "<pad>", "", "<mask_2>"],
            Self::Plain => [""; 7],
        }
    }

    /// Whether the mask takes in the space before it, as fairseq's does.
    pub fn mask_takes_space(self) -> bool {
        self.default_tokens()[6] == "<mask>"
    }

    pub fn sentencepiece_file(self) -> Option<&'static str> {
        match self {
            Self::T5 | Self::Pegasus => Some("spiece.model"),
            Self::Llama => Some("tokenizer.model"),
            Self::XlmRoberta | Self::Mbart | Self::Mbart50 => Some("sentencepiece.bpe.model"),
            _ => None,
        }
    }

    /// The codes of its languages, each of which is a token.
    pub fn languages(self) -> impl Iterator<Item = &'static str> {
        LANGUAGES.split(' ').take(match self {
            Self::Mbart => 25,
            Self::Mbart50 => usize::MAX,
            _ => 0,
        })
    }
}
