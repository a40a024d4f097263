//! The configurations and models that `deploy` has made for one name, and their removal.

use serde_json::Value;

use crate::api::{Api, Called, Cause};
use crate::resource::{Kind, Resource, files_of};
use crate::users::Users;
use crate::{ENDPOINT_TAG, Interrupts, Name, OWNER_TAG, Result};

#[derive(Default)]
pub struct Revisions<'a> {
    /// Each with its description. The configurations come first, since they use the models.
    pub ours: Vec<(Resource<'a>, Value)>,
    /// Why a namesake is not among them.
    pub remarks: Vec<String>,
}

impl<'a> Revisions<'a> {
    /// Finds the first deployment's by their name, and each update's by their tag.
    pub fn find(api: &'a Api, name: &Name) -> Called<Self> {
        let mut found = Self::default();
        for kind in [Kind::Configuration, Kind::Model] {
            let first = kind.named(api, name);
            let later = match kind.list(api, Some(name.stem())) {
                Err(refusal) if refusal.cause == Cause::Denied => {
                    tracing::warn!("whatever an update made is not looked for: {refusal}");
                    Vec::new()
                }
                listed => listed?,
            };
            let start = format!("{}-", name.stem());
            let later =
                later.into_iter().filter(|it| *it != first && it.name.as_str().starts_with(&start));
            for resource in [first.clone()].into_iter().chain(later) {
                let Some((description, tags)) = resource.find()? else { continue };
                let endpoint = tags.get(ENDPOINT_TAG).unwrap_or(resource.name.as_str());
                if tags.owner().is_some() && endpoint.eq_ignore_ascii_case(name.as_str()) {
                    found.ours.push((resource, description));
                } else if tags.owner().is_none() && resource == first {
                    found.remarks.push(format!("{}, and it stays", foreign(&resource)));
                }
            }
        }
        Ok(found)
    }

    /// Those that nothing uses but what is `leaving`. The log says why each of the others stays.
    pub fn unused(self, leaving: &[Resource<'a>]) -> Called<Self> {
        let Some((first, _)) = self.ours.first() else { return Ok(self) };
        let users = Users::find(first.api, leaving)?;
        let is_unused = |(resource, _): &(Resource<'a>, Value)| {
            users
                .of(resource)
                .inspect(|user| tracing::warn!("{resource} stays: {user} uses it"))
                .is_none()
        };
        Ok(Self { ours: self.ours.into_iter().filter(is_unused).collect(), ..self })
    }

    pub fn remove(&self, interrupts: &Interrupts) -> Result<()> {
        for (resource, description) in &self.ours {
            resource.remove(interrupts)?;
            if let Some(url) = files_of(description) {
                tracing::info!("the model's files stay at {}", resource.api.quote(url));
            }
        }
        Ok(())
    }
}

pub fn foreign(resource: &Resource) -> String {
    format!("{resource} has no tag {OWNER_TAG}, so `deploy` did not make it")
}
