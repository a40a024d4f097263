//! The settings that each model of `--models` may have for itself.

use super::declaration::{Declaration, Group};
use super::table::DECLARATIONS;

/// The groups that are about a model, but for [`SHARED`].
const GROUPS: [Group; 5] =
    [Group::Model, Group::Hardware, Group::Limits, Group::Requests, Group::Python];
/// These are about the machine. A token must also stay out of a file that gets packed.
const SHARED: [&str; 7] = [
    "hf_token",
    "cache_dir",
    "offline",
    "max_unpacked_size",
    "memory",
    "edge_memory",
    "gpu_memory",
];

fn is_per_model(setting: &Declaration) -> bool {
    (GROUPS.contains(&setting.group) && !SHARED.contains(&setting.field))
        || setting.field == "max_queued_requests"
}

/// The field that a key of a model's table sets. The error continues a sentence about the key.
pub fn field_of_key(key: &str) -> Result<&'static str, String> {
    let flag = key.trim_start_matches('-').replace('_', "-");
    match DECLARATIONS.iter().find(|setting| setting.flag() == flag) {
        Some(setting) if is_per_model(setting) => Ok(setting.field),
        Some(_) => Err(format!("is not for one model; give it to the command, as --{flag}")),
        None => {
            let keys = DECLARATIONS.iter().filter(|it| is_per_model(it)).map(Declaration::flag);
            let nearest = keys.min_by_key(|known| strsim::damerau_levenshtein(known, &flag));
            Err(format!("is not a setting; the nearest is `{}`", nearest.unwrap_or_default()))
        }
    }
}
