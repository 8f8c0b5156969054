//! The query of a write, checked as kube-apiserver checks it.

use holdfast_proto::api::status::Status;

use super::options::{cause, invalid_options};
use super::request::ApiRequest;
use crate::objects::patch::APPLY;
use crate::objects::{FieldValidation, media_type};

const MAX_MANAGER: usize = 128;

/// What the query of a write asks for.
#[derive(Default)]
pub struct WriteOptions {
    pub manager: String,
    pub is_forced: bool,
    pub is_dry_run: bool,
    pub field_validation: FieldValidation,
}

/// Parses the query. `dry_run` is that of a delete's body.
pub fn parse(
    ApiRequest { info, wire: request, .. }: &ApiRequest<'_>,
    dry_run: Option<&str>,
) -> Result<WriteOptions, Status> {
    let query = &info.query;
    let invalid = |reason: &str, field: &str, message: &str| {
        let kind = match request.method.as_str() {
            "POST" => "CreateOptions",
            "PUT" => "UpdateOptions",
            "PATCH" => "PatchOptions",
            _ => "DeleteOptions",
        };
        Err(invalid_options(kind, vec![cause(reason, field, message)]))
    };
    let manager = query.text("fieldManager");
    let is_patch = request.method == "PATCH";
    let is_apply = is_patch && media_type(&request.content_type) == APPLY;
    if is_apply && manager.is_empty() {
        return invalid("Required", "fieldManager", "Required value: is required for apply patch");
    }
    if is_patch && !is_apply && query.get("force").is_some() {
        return invalid("Forbidden", "force", "Forbidden: may not be specified for non-apply patch");
    }
    if manager.len() > MAX_MANAGER {
        return invalid("TooLong", "fieldManager", &format!("Too long: may not be more than {MAX_MANAGER} bytes"));
    }
    if manager.contains(char::is_control) {
        return invalid("Invalid", "fieldManager", "Invalid value: it has a character that cannot be printed");
    }
    let dry_run = query.get("dryRun").or(dry_run);
    if dry_run.is_some_and(|it| it != "All") {
        return invalid("NotSupported", "dryRun", "Unsupported value: supported values: \"All\"");
    }
    let field_validation = match query.text("fieldValidation") {
        "Ignore" => FieldValidation::Ignore,
        "" | "Warn" => FieldValidation::Warn,
        "Strict" => FieldValidation::Strict,
        _ => return invalid("NotSupported", "fieldValidation", "Unsupported value: use Ignore, Strict or Warn"),
    };
    let program = request.user_agent.split('/').next().filter(|it| !it.is_empty()).unwrap_or("unknown");
    Ok(WriteOptions {
        manager: (if manager.is_empty() { program } else { manager }).chars().take(MAX_MANAGER).collect(),
        is_forced: query.flag("force") == Some(true),
        is_dry_run: dry_run.is_some(),
        field_validation,
    })
}
