"""What the tests of `chat` share."""

from agent.core.events import Progress
from agent.interfaces.chat.conversation import Chat
from support.messages_api import MessagesApi


def serving(user, service, monkeypatch):
    """For a fixture: the scripted server, known to the user and to this process, where retries do not wait."""

    async def sleep(wait_s):
        server.waits_s.append(wait_s)

    monkeypatch.setattr("agent.workflows.model.client.sleep", sleep)
    with MessagesApi() as server:
        server.waits_s = []
        user.env |= server.env
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


class Screen(Progress):
    def __init__(self):
        self.printed, self.notices = "", []

    def text(self, piece):
        self.printed += piece

    def notice(self, text):
        self.notices.append(text)


async def send(service, message="do something", resume=False, model=None, screen=None):
    """One message, as a new process would send it."""
    return await Chat(service, screen or Screen(), None, resume, model).send(message)
