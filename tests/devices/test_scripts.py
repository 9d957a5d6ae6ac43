from tests.script.running import execute, watched

SCRIPT = """
maker, critic = mlp(4, 8, Fused(), nn.Dropout(0.1)).cuda(), mlp(8, 1).cuda()
optimizer, scaler = torch.optim.Adam([*maker.parameters(), *critic.parameters()]), torch.amp.GradScaler(init_scale=64.0)
for _ in range(5):
    with torch.autocast("cuda"):
        made = maker(torch.randn(32, 4).cuda())
        loss = critic(made + 0.1 * torch.randn_like(made)).float().square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer), scaler.update()
show(maker, critic, torch.rand(1, device="cuda"))
"""


def test_a_script_with_autocast_and_draws_on_the_device_is_unchanged_and_checked():
    plain, guard = execute(SCRIPT), watched(SCRIPT)
    assert guard.printed == plain and len(guard.reports) == 2 and all(guard.reports), guard.reports
    assert watched(SCRIPT, 1.05).reports[0].culprit.module == "maker.2"
