//! The names of Whisper's languages.

/// Each has its code, its name, and any other names.
const LANGUAGES: &str = "af/afrikaans, am/amharic, ar/arabic, as/assamese, az/azerbaijani, ba/bashkir, be/belarusian, \
    bg/bulgarian, bn/bengali, bo/tibetan, br/breton, bs/bosnian, ca/catalan/valencian, cs/czech, \
    cy/welsh, da/danish, de/german, el/greek, en/english, es/spanish/castilian, et/estonian, \
    eu/basque, fa/persian, fi/finnish, fo/faroese, fr/french, gl/galician, gu/gujarati, \
    ha/hausa, haw/hawaiian, he/hebrew, hi/hindi, hr/croatian, ht/haitian creole/haitian, \
    hu/hungarian, hy/armenian, id/indonesian, is/icelandic, it/italian, ja/japanese, \
    jw/javanese, ka/georgian, kk/kazakh, km/khmer, kn/kannada, ko/korean, la/latin, \
    lb/luxembourgish/letzeburgesch, ln/lingala, lo/lao, lt/lithuanian, lv/latvian, mg/malagasy, \
    mi/maori, mk/macedonian, ml/malayalam, mn/mongolian, mr/marathi, ms/malay, mt/maltese, \
    my/myanmar/burmese, ne/nepali, nl/dutch/flemish, nn/nynorsk, no/norwegian, oc/occitan, \
    pa/punjabi/panjabi, pl/polish, ps/pashto/pushto, pt/portuguese, \
    ro/romanian/moldavian/moldovan, ru/russian, sa/sanskrit, sd/sindhi, si/sinhala/sinhalese, \
    sk/slovak, sl/slovenian, sn/shona, so/somali, sq/albanian, sr/serbian, su/sundanese, \
    sv/swedish, sw/swahili, ta/tamil, te/telugu, tg/tajik, th/thai, tk/turkmen, tl/tagalog, \
    tr/turkish, tt/tatar, uk/ukrainian, ur/urdu, uz/uzbek, vi/vietnamese, yi/yiddish, yo/yoruba, \
    yue/cantonese, zh/chinese/mandarin";

fn names(name: &str) -> Option<impl Iterator<Item = &'static str> + use<>> {
    LANGUAGES.split(", ").map(|it| it.split('/')).find(|names| names.clone().any(|it| it == name))
}

/// The token of a language that is given by its code, a name or that token, in any letter case.
pub fn token(language: &str) -> String {
    let language = language.to_lowercase();
    let language = bare(&language);
    format!("<|{}|>", names(language).and_then(|mut names| names.next()).unwrap_or(language))
}

/// The name of a token's language, or else its code.
pub fn name(token: &str) -> &str {
    names(bare(token)).and_then(|mut names| names.nth(1)).unwrap_or(bare(token))
}

pub fn bare(token: &str) -> &str {
    token.trim_start_matches("<|").trim_end_matches("|>")
}
