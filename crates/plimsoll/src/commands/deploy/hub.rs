//! How a container is told to download a model from the Hub, with no secret that was not asked for.

use anyhow::Result;
use server::Url;

use super::subject::Subject;
use super::variables::Variables;
use crate::settings::{Given, Usage, field_of};

const MIRROR: &str = "HF_ENDPOINT";

/// Names the commit that was planned, so that an instance which starts later serves the same one.
pub fn name_model(
    variables: &mut Variables,
    subject: &Subject,
    commit: &str,
    given: &Given,
) -> Result<()> {
    let source = &subject.model_settings.source;
    variables.set("HF_MODEL_ID", &source.model);
    variables.set("HF_MODEL_REVISION", commit);
    subject.base.iter().for_each(|base| variables.set("PLIMSOLL_BASE_MODEL", base));

    let mut other_fix = String::new();
    if let Some(mirror) = given.environment.get(MIRROR).filter(|_| variables.get(MIRROR).is_none())
    {
        let bare = without_secrets(mirror);
        variables.set(MIRROR, bare.as_ref().unwrap_or(mirror));
        if bare.is_some() {
            tracing::warn!("the password or query in {MIRROR} is not passed on");
            other_fix = format!(", or --env {MIRROR} to pass on its password");
        }
    }

    // A token that is merely exported here is for this machine.
    if let Some(flag) = given.choice("hf_token").filter(|choice| choice.origin.starts_with("--")) {
        variables.hide("HF_TOKEN", &flag.text);
    }
    if variables.names().any(|name| field_of(name) == Some("hf_token")) {
        tracing::warn!(
            "whoever may describe the SageMaker model can read the Hub's token; with --bucket it \
             stays here"
        );
    } else if source.offline {
        tracing::warn!(
            "the container gets no token, and offline it is unknown whether {} needs one; if so, \
             give --bucket or --env HF_TOKEN",
            source.model
        );
    } else if !subject.is_public(variables.get(MIRROR))? {
        return Err(Usage(format!(
            "the container could not download {}; give --bucket to upload it from here, or --env \
             HF_TOKEN or --hf-token to pass on a token, which whoever may describe the SageMaker \
             model can read{other_fix}",
            source.model
        ))
        .into());
    }
    Ok(())
}

/// The address without its user, password and query. `None` if it has none of them.
fn without_secrets(address: &str) -> Option<String> {
    let whole = Url::parse(address).ok()?;
    let mut bare = whole.clone();
    bare.set_query(None);
    bare.set_password(None).and(bare.set_username("")).ok()?;
    (bare != whole).then(|| bare.as_str().trim_end_matches('/').into())
}
