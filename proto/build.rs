use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet};

/// The bodies of a Frame that hold lists of messages.
const WITH_LISTS: [&str; 8] =
    ["changes", "discovery", "objects", "pulled", "response", "rollout_report", "rollouts", "site"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=holdfast.proto");
    let mut files = protox::compile(["holdfast.proto"], ["."])?;
    files.file.push(outline(&files).ok_or("holdfast.proto has no Frame")?);
    prost_build::Config::new()
        .bytes(["."])
        // The same documents must make the same bytes, or a transfer of them could not be resumed.
        .btree_map(["."])
        // These may hold a bearer token, a password or a user's data.
        .skip_debug([".holdfast.v1.Credential", ".holdfast.v1.OutboxMessage", ".holdfast.v1.Pull"])
        .compile_fds(files)?;
    Ok(())
}

/// A message that reads those bodies of a Frame as plain bytes, and skips all else.
fn outline(files: &FileDescriptorSet) -> Option<FileDescriptorProto> {
    let frame = files.file.iter().flat_map(|file| &file.message_type).find(|message| message.name() == "Frame")?;
    let as_bytes = |field: &FieldDescriptorProto| FieldDescriptorProto {
        r#type: Some(Type::Bytes.into()),
        type_name: None,
        oneof_index: None,
        ..field.clone()
    };
    let field = frame.field.iter().filter(|field| WITH_LISTS.contains(&field.name())).map(as_bytes).collect();
    Some(FileDescriptorProto {
        name: Some("outline.proto".into()),
        package: Some("outline".into()),
        message_type: vec![DescriptorProto { name: Some("Outline".into()), field, ..Default::default() }],
        ..Default::default()
    })
}
