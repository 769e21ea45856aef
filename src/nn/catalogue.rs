//! Finds the architecture that a `config.json` names.

use super::{Architecture, Config, bert, gpt2, llama, mamba, resnet, rwkv, staged_resnet, vit};
use crate::base::{Result, error};

impl Architecture {
    pub fn of(config: &mut Config) -> Result<&'static Self> {
        let (key, name) = match (config.text("model_type")?, config.text("architecture")?) {
            (Some(name), _) => ("model_type", name),
            (None, Some(name)) => ("architecture", name),
            (None, None) => {
                return Err(error!(
                    Format,
                    "the config has neither model_type nor timm's architecture"
                ));
            }
        };
        let all = [&gpt2::GPT2]
            .into_iter()
            .chain(llama::FAMILIES)
            .chain([&mamba::MAMBA, &rwkv::RWKV])
            .chain(bert::FAMILIES)
            .chain(vit::FAMILIES)
            .chain([&staged_resnet::RESNET])
            .chain(resnet::RESNETS);
        let mut known = all.filter(|known| known.is_from_timm() == (key == "architecture"));
        let names = known.clone().map(|known| known.name).collect::<Vec<_>>().join(", ");
        let found = known.find(|known| known.name == name);
        let found = found.ok_or_else(|| {
            config
                .not_implemented(key, format_args!("{name:?}"))
                .advising(format_args!("supported: {names}"))
        })?;
        let classes = config.texts("architectures")?;
        let head_of = |class: &str| found.encoder.as_ref()?.head_of(class);
        config.head = classes.first().and_then(|class| head_of(class)).unwrap_or_default();
        let fits = |class: &str| {
            found.transformers.as_ref().is_some_and(|own| own.classes.contains(&class))
                || head_of(class).is_some()
        };
        match classes.iter().find(|class| !fits(class)) {
            Some(class) => Err(config.not_implemented("architectures", format_args!("{class:?}"))),
            None => Ok(found),
        }
    }

    fn is_from_timm(&self) -> bool {
        self.transformers.is_none() && self.encoder.is_none()
    }
}
