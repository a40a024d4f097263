//! What one run of `deploy` has created, so that it can be removed or named.

use std::sync::atomic::AtomicBool;

use aws::{Bucket, Url};

use crate::api::{Api, Call, Called};
use crate::resource::{Kind, Resource};
use crate::users::Users;
use crate::{Deployment, Error, Interrupts, Result};

/// Uploads the model. If it fails, or its flag is set, it must leave nothing.
pub trait Upload: FnOnce(&Url, &AtomicBool) -> Result<()> {}
impl<F: FnOnce(&Url, &AtomicBool) -> Result<()>> Upload for F {}

pub struct Ledger<'a> {
    api: &'a Api,
    deployment: &'a Deployment,
    interrupts: &'a Interrupts,
    uploaded: Option<&'a Url>,
    /// The resources that were requested and may exist, in order.
    created: Vec<Resource<'a>>,
}

impl<'a> Ledger<'a> {
    pub fn new(api: &'a Api, deployment: &'a Deployment, interrupts: &'a Interrupts) -> Self {
        Self { api, deployment, interrupts, uploaded: None, created: Vec::new() }
    }

    /// Uploads the model if that is needed, and makes the calls.
    pub fn create(&mut self, upload: impl Upload, calls: &[(Kind, Call)]) -> Result<()> {
        if let Some(url) = self.deployment.upload() {
            upload(url, self.interrupts.flag())?;
            self.uploaded = Some(url);
        }
        for (kind, call) in calls {
            self.interrupts.check()?;
            let resource = kind.named_in(self.api, &call.request).expect("a request has its name");
            match self.api.call(call) {
                Ok(_) => {}
                Err(refusal) if !refusal.may_have_worked => return Err(refusal.into()),
                // The resource exists and is ours, so only the reply was lost.
                Err(_) if self.owns(&resource).is_ok_and(|owns| owns) => {}
                Err(refusal) => {
                    self.created.push(resource);
                    return Err(refusal.into());
                }
            }
            tracing::info!("created {resource}");
            self.created.push(resource);
        }
        self.interrupts.check()
    }

    fn owns(&self, resource: &Resource) -> Called<bool> {
        Ok(resource.find()?.is_some_and(|(_, tags)| tags.owner() == Some(&self.deployment.id)))
    }

    /// Leaves a resource out of what is undone.
    pub fn forget(&mut self, resource: &Resource<'a>) {
        self.created.retain(|it| it != resource);
    }

    /// Undoes everything after a failure, and adds to its cause how that went.
    pub fn abandon(&mut self, cause: Error) -> Error {
        let cause = if self.interrupts.take() { Error("interrupted".into()) } else { cause };
        tracing::warn!("the deployment failed; removing what it created");
        match self.undo() {
            Ok(()) => cause.and("Nothing that it created is left"),
            Err(left) => cause.and(left),
        }
    }

    /// Removes what was created, newest first. It stops at the first resource that cannot be
    /// removed, since that still uses the ones before it.
    pub fn undo(&mut self) -> Result<()> {
        let mut users = None;
        while let Some(resource) = self.created.last() {
            self.remove(resource, &mut users).map_err(|cause| {
                let name = &self.deployment.name;
                let fix = match self.deployment.is_update {
                    true => "the next update removes the configuration and the model".into(),
                    false => format!("run {}", name.command("undeploy")),
                };
                Error(format!(
                    "Removing {resource} did not finish ({cause}), which leaves {}: {fix}",
                    self.left()
                ))
            })?;
            self.created.pop();
        }
        let Some(url) = self.uploaded else { return Ok(()) };
        let delete = |bucket: Bucket| {
            if url.is_folder() { bucket.delete_folder(&url.key) } else { bucket.delete(&url.key) }
        };
        let deleted = Bucket::open(&url.bucket).and_then(delete);
        deleted.map_err(|cause| Error(format!("The upload may still be at {url}: {cause}")))?;
        tracing::info!("removed {url}");
        Ok(())
    }

    fn remove(&self, resource: &Resource<'a>, users: &mut Option<Users<'a>>) -> Result<()> {
        // In a long wait, another may have removed it and taken the name, or begun to use it.
        if !self.owns(resource)? {
            return Ok(());
        }
        if matches!(resource.kind, Kind::Configuration | Kind::Model) && users.is_none() {
            // A job that was just stopped may still be listed as running.
            let job = Kind::Job.named(self.api, &self.deployment.name);
            *users = Some(Users::find(self.api, &[job])?);
        }
        match users.as_ref().and_then(|users| users.of(resource)) {
            Some(user) => Err(Error(format!("{user} uses it"))),
            None => resource.remove(self.interrupts),
        }
    }

    /// What has been created and not removed, as a list in words.
    pub fn left(&self) -> String {
        let resource = |it: &Resource| match it.kind {
            Kind::Endpoint | Kind::Job => format!("{it} (charged for)"),
            Kind::Configuration | Kind::Model => it.to_string(),
        };
        let upload = self.uploaded.map(|url| format!("the upload {url}"));
        Vec::from_iter(self.created.iter().rev().map(resource).chain(upload)).join(", ")
    }
}
