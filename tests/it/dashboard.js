// Drives the dashboard in Chromium. dashboard.rs runs it, and opens its gate when it asks.
//
// Usage: node dashboard.js CHROMIUM URL TOKEN READER_TOKEN KEY_WITH_MARKUP

const assert = require('node:assert/strict');
const { chromium } = require('playwright-core');

const [executablePath, url, token, readerToken, markup] = process.argv.slice(2);
const QUIET = ['--disable-gpu', '--disable-quic', '--no-proxy-server', '--disable-background-networking', '--disable-component-update', '--disable-sync'];

function ask(words) {
  console.log(words);
  return new Promise((resume) => process.stdin.once('data', resume));
}

(async () => {
  const browser = await chromium.launch({ executablePath, args: QUIET, timeout: 90_000 });
  const page = await browser.newPage();
  page.setDefaultTimeout(90_000);
  const [complaints, requests] = [[], []];
  page.on('pageerror', (error) => complaints.push(error.message));
  page.on('console', (message) => /policy|trusted/i.test(message.text()) && complaints.push(message.text()));
  page.on('request', (request) => requests.push(request.url()));
  const button = (name) => page.getByRole('button', { name, exact: true });
  const within = (name) => page.getByRole('region', { name });
  const sees = (place, text) => place.getByText(text).first().waitFor();

  await page.goto(url);
  await page.getByLabel('Token').fill('wrong');
  await page.keyboard.press('Enter');
  await sees(page, 'not the daemon’s');
  assert.equal(await page.getByText('items').count(), 0);
  await page.getByLabel('Token').fill(token);
  await page.keyboard.press('Enter');
  await sees(page, '1 of 3 jobs needs attention');
  await sees(within('Jobs').locator('tbody tr').first(), `two rows make the key \`twice:${markup}\``);
  await sees(within('Jobs'), /% full, .*% false positives/);
  await within('Coming up').getByRole('img', { name: /^items: \d+ runs and 1 peaks/ }).waitFor();

  // A run, by keyboard. The button keeps the focus while the page changes.
  await ask('close the gate');
  await button('Run items').focus();
  await page.keyboard.press('Enter');
  await within('Jobs').getByRole('progressbar').waitFor();
  assert.equal(await page.evaluate(() => document.activeElement.ariaLabel), 'Cancel items');
  await ask('open the gate');
  await sees(within('Jobs'), '1 of 200 keys changed');
  await sees(within('Live events'), 'item:changed');

  await page.keyboard.press('Tab');
  await page.keyboard.press('Enter');
  await sees(within('Jobs'), 'paused');
  assert.equal(await page.evaluate(() => document.activeElement.ariaLabel), 'Resume items');
  await button('Purge…').click();
  await page.getByLabel('What').fill('item:other');
  assert(await button('Purge').isDisabled());
  await button('Dry run').click();
  await sees(page, 'This would purge 0 keys.');
  await page.getByLabel('What').fill(`item:${markup}`);
  assert(await button('Purge').isDisabled());
  await button('Dry run').click();
  await sees(page, 'This would purge 1 key.');
  await sees(page, 'its keys would stay deleted');
  await ask('the key is still there');
  await button('Purge').click();
  await sees(page, 'Purged 1 key.');
  await ask('the key is gone');
  await page.keyboard.press('Escape');
  await sees(within('Live events').locator('li', { hasText: 'purge' }), `item:${markup}`);
  await button('Resume items').click();

  await button('Explain a key').click();
  await page.getByRole('textbox', { name: 'Key' }).fill('item:item 7');
  await page.keyboard.press('Enter');
  await sees(page, 'The cache has what the source calls for.');
  await page.keyboard.press('Escape');

  await within('Jobs').getByRole('link', { name: 'items' }).click();
  await within('Runs').getByRole('img', { name: /^Run time/ }).waitFor();
  await sees(within('When its keys expire'), 'More jitter would spread them');
  assert.equal(await page.locator('main img, dialog img, b').count(), 0);

  // The link signs in, and the reader token offers no action.
  await button('Sign out').click();
  await page.setViewportSize({ width: 360, height: 740 });
  await page.goto(`${url}#token=${readerToken}`);
  await sees(within('Jobs'), 'items');
  assert.equal(page.url(), `${url}#/`);
  assert.equal(await page.getByRole('button', { name: /^(Run|Pause|Purge)/ }).count(), 0);
  assert(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), 'it is wider than a phone');

  await ask('stop the cache');
  await sees(page.locator('.summary'), 'cache `main`: cannot reach');
  await ask('stop the daemon');
  await sees(page, 'The daemon does not answer');
  assert.deepEqual(complaints, []);
  assert.deepEqual(requests.filter((it) => !it.startsWith(url) || it.split('#')[0].includes(token)), []);
  await browser.close();
  process.exit(0);
})();
