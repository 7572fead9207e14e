//! A plugin that every publish has to pass, and that takes some to their queue by way of its own exchange type.

use crate::client::declare_exchange;
use crate::world::World;
use lockstep_actors::plugin::{Context, Hooks, Plugin, Publish, Registered, Result, Route};

struct Detour;

impl Plugin for Detour {
    const NAME: &str = "detour";
    type Config = ();

    fn hooks(hooks: &mut Hooks<Self>, (): &()) {
        hooks.intercept(Self::divert).exchange_type("x-detour", Self::route);
    }

    async fn start(_: Context, (): ()) -> Result<Self> {
        Ok(Self)
    }
}

impl Detour {
    async fn divert(&mut self, batch: &mut [Publish]) -> Result {
        for publish in batch.iter_mut().filter(|it| it.exchange().is_empty() && it.routing_key() == "left") {
            publish.redirect("detour", "left");
            publish.change(|message| message.with_header("diverted", true));
        }
        Ok(())
    }

    async fn route(&mut self, batch: &mut [Route]) -> Result {
        batch.iter_mut().for_each(|route| route.send_to("left"));
        Ok(())
    }
}

pub fn plugin() -> Registered {
    Registered::new::<Detour>(())
}

pub fn declare(world: &mut World) {
    let mut client = world.client(0);
    world.ask(&mut client, declare_exchange("detour", "x-detour", Default::default()));
    world.has_detour = true;
}
